"""A sign that a button's click is waiting for a busy kernel."""

import anywidget
import ipywidgets
import traitlets


class WaitingSign(anywidget.AnyWidget):
    """Put it in the same box as `button`. The browser shows it from a click until the kernel has the click."""

    _esm = """
    export default { render({ model, el }) {
      el.style.alignSelf = "center";
      el.style.color = "var(--jp-ui-font-color1)";
      const clicked = ({ target }) => {
        if (target.closest("button")?.parentNode === el.parentNode) {
          el.textContent = "Waiting for the kernel. If a cell is running, this starts when it ends.";
        }
      };
      document.addEventListener("click", clicked, true);
      model.on("change:answered", () => (el.textContent = ""));
      return () => document.removeEventListener("click", clicked, true);
    } };
    """
    answered = traitlets.Int().tag(sync=True)

    def __init__(self, button: ipywidgets.Button) -> None:
        super().__init__()
        button.on_click(lambda _: self.set_trait("answered", self.answered + 1))
