"""JupyterLab on loopback, with its token and none of the user's configuration, and Chromium to drive it."""

import json
import os
import secrets
import subprocess
import sys

import pytest

from support import free_port, wait_until

PATIENCE_MS = 300_000
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # every cell is in the page, seen or not
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
# Widgets' scripts load as late as in a busy browser. After 2 s anywidget stops passing them the kernel's updates.
SLOW_SCRIPTS = """
const create = URL.createObjectURL, wait = "await new Promise(done => setTimeout(done, 2500));";
URL.createObjectURL = (blob) => {
  if (blob.type !== "text/javascript") return create(blob);
  window.slowedScripts = true;
  return create(new Blob([wait, blob], { type: blob.type }));
};
"""


class Lab:
    def __init__(self, page, root):
        self.page, self.root = page, root

    def command(self, name, **arguments):
        """Starts one of JupyterLab's commands, as its menu would, and does not wait for it."""
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def open(self, name):
        """The notebook's panel, once its kernel is ready."""
        self.command("docmanager:open", path=name)
        self.page.wait_for_function(
            "name => jupyterapp.shell.currentWidget?.context?.path === name"
            " && jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus === 'idle'",
            arg=name,
        )
        panel_id = self.page.evaluate("jupyterapp.shell.currentWidget.id")
        return self.page.locator(f"[id={panel_id!r}]")

    def set_parameters(self, **values):
        """Adds lines to the parameters cell of the open notebook."""
        self.page.evaluate(
            """lines => {
              const cells = [...jupyterapp.shell.currentWidget.content.model.cells];
              const text = cells.find(cell => cell.getMetadata('tags')?.includes('parameters')).sharedModel;
              text.setSource(text.getSource() + lines);
            }""",
            "".join(f"\n{name} = {value!r}" for name, value in values.items()),
        )

    def save_and_reload(self, name):
        """Returns the notebook's panel in the new page."""
        self.save()
        self.reload()
        return self.open(name)

    def reload(self):
        self.page.reload()
        self.page.wait_for_function("() => window.jupyterapp?.restored.then(() => true)")

    def save(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")

    def shut_down_kernel(self):
        self.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")


@pytest.fixture(scope="module")
def lab(program, tmp_path_factory):
    chromium, playwright = program("chromium"), pytest.importorskip("playwright.sync_api")
    home, root, port, token = *map(tmp_path_factory.mktemp, ("home", "lab")), free_port(), secrets.token_hex()
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    folders += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    for name, content in SETTINGS.items():
        path = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(content))
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--ServerApp.port_retries=0"]
    flags += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.news_url=None"]
    flags += ["--ServerApp.terminals_enabled=False", "--ServerApp.jpserver_extensions=jupyter_lsp=False"]
    log = home / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *flags],
            cwd=root,
            env=os.environ | {name: str(home / name) for name in folders} | {"JUPYTER_TOKEN": token},
            stdout=output,
            stderr=output,
        )
    try:
        wait_until(lambda: "is running at" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        with playwright.sync_playwright() as driver:
            offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
            browser = driver.chromium.launch(executable_path=chromium, args=offline)
            page = browser.new_page(viewport={"width": 1500, "height": 1100}, reduced_motion="reduce")
            page.add_init_script(SLOW_SCRIPTS)
            page.set_default_timeout(PATIENCE_MS)
            playwright.expect.set_options(timeout=PATIENCE_MS)
            page.goto(f"http://127.0.0.1:{port}/lab?token={token}")
            page.locator(".jp-Launcher").wait_for()
            yield Lab(page, root)
    finally:
        server.terminate()
        server.wait()
