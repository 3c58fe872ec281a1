"""The widgets that run our own JavaScript. Only this module needs anywidget, so it is imported late.

Their own state never changes. If a busy browser takes over 2 s to load a widget's script, anywidget shows the widget
but silently drops every update to it from then on. So each script watches a plain ipywidgets widget instead.
"""

from pathlib import Path

import anywidget
import ipywidgets
import traitlets


def _read(*names: str) -> str:
    return "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in names)


class _Watcher(anywidget.AnyWidget):
    """A script that shows the state of the widget `source`."""

    source_id = traitlets.Unicode().tag(sync=True)

    def __init__(self, source: ipywidgets.Widget) -> None:
        super().__init__(source_id=source.model_id)


class Charts(_Watcher):
    """Draws a dashboard's `LiveState`."""

    _esm = _read("chart.js", "listing.js", "dashboard.js")  # anywidget loads one module
    _css = _read("dashboard.css")


class WaitingText(_Watcher):
    """The text inside a `WaitingSign`. A click on the sign's button shows it, and the kernel's answer hides it."""

    _esm = """
    export default { async render({ model, el }) {
      const sign = await model.widget_manager.get_model(model.get("source_id"));
      el.classList.add("forge-waiting");
      el.style.alignSelf = "center";
      el.style.color = "var(--jp-ui-font-color1)";
      const clicked = ({ target }) => {
        if (target.closest("button")?.parentNode === el.parentNode?.parentNode) {
          el.textContent = "Waiting for the kernel. If a cell is running, this starts when it ends.";
        }
      };
      document.addEventListener("click", clicked, true);
      sign.on("change:answered", () => (el.textContent = ""), el);
      return () => { document.removeEventListener("click", clicked, true); sign.off(null, null, el); };
    } };
    """


class MessageSender(anywidget.AnyWidget):
    """On a click on the button before it, empties the text field of their box and sends the kernel that text.

    A field's own updates are held back while the kernel is busy, so a click can arrive before what was typed.
    """

    _esm = """
    export default { render({ model, el }) {
      el.classList.add("forge-sender");
      const clicked = ({ target }) => {
        if (target.closest("button")?.nextSibling !== el) return;
        const field = el.parentNode.querySelector("textarea");
        model.send({ message: field.value });
        field.value = "";
        field.dispatchEvent(new Event("input", { bubbles: true }));
      };
      document.addEventListener("click", clicked, true);
      return () => document.removeEventListener("click", clicked, true);
    } };
    """
