"""A sign that a button's click is waiting for a busy kernel."""

from importlib.util import find_spec

import ipywidgets
import traitlets


class WaitingSign(ipywidgets.Box):
    """A notice that the browser shows from a click on `button` until the kernel receives the click.

    Put it in the same box as `button`. Without anywidget it stays empty.
    """

    answered = traitlets.Int().tag(sync=True)  # counts the clicks that have reached the kernel

    def __init__(self, button: ipywidgets.Button) -> None:
        super().__init__()
        if find_spec("anywidget"):
            from forge_lab.widgets.frontend import WaitingText

            self.children = [WaitingText(self)]
        button.on_click(lambda _: self.set_trait("answered", self.answered + 1))
