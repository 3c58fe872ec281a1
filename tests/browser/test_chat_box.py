"""The chat box while an answer is being written, or a cell is running."""

import nbformat
import pytest

expect = pytest.importorskip("playwright.sync_api").expect

# It answers a message that begins with "long" until the file `enough` exists.
CHAT = """
import time
from pathlib import Path
from forge_lab.widgets import ChatBox

class Echo:
    notice, turns = "", []

    def send(self, message, on_text):
        on_text(f"re {message}")
        while message.startswith("long") and not Path("enough").exists():
            time.sleep(0.01)
            on_text("\\n")
        self.turns.append(message)

    def reset(self):
        self.turns.clear()

Path("enough").unlink(missing_ok=True)
ChatBox(chat := Echo())"""
STOPPED = "Stopped. The model will not see this exchange."


class Box:
    def __init__(self, lab, name, next_cell):
        cells = [nbformat.v4.new_code_cell(source) for source in (CHAT, next_cell)]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), lab.root / name)
        self.panel = lab.open(name)
        lab.command("notebook:run-cell-and-select-next")
        self.field = self.panel.get_by_placeholder("Your message")
        self.entries = self.panel.locator(".mathjax_ignore div")
        self.next_cell = self.panel.locator(".jp-CodeCell").nth(1)
        for script in (".forge-sender", ".forge-waiting"):
            expect(self.panel.locator(script)).to_be_attached()

    def click(self, name):
        self.panel.get_by_role("button", name=name, exact=True).click()

    def send(self, *messages):
        for message in messages:
            self.field.press_sequentially(message)
            self.click("Send")

    def run_next_cell(self):
        self.next_cell.locator(".cm-content").press("Control+Enter")


def test_stop_ends_an_answer_and_messages_and_cells_wait_their_turn(lab):
    box = Box(lab, "turns.ipynb", "print('saw', *chat.turns)")
    box.send("long one", "never")
    expect(box.entries).to_have_text(["long one", "re long one", "…", "never", "…"])
    box.click("Stop")  # waits for the button to stand still, while the answer grows
    expect(box.entries.last).to_be_in_viewport()
    expect(box.entries).to_have_text(["long one", "re long one", STOPPED, "never", STOPPED])

    box.send("long two")
    expect(box.entries).to_have_count(8)
    box.click("New chat")
    expect(box.entries).to_have_count(0)

    box.send("long three", "four")
    expect(box.entries).to_have_count(5)
    box.run_next_cell()
    expect(box.next_cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
    (lab.root / "enough").touch()
    expect(box.next_cell.locator(".jp-OutputArea-output")).to_have_text("saw long three four")
    expect(box.entries).to_have_text(["long three", "re long three", "four", "re four"])
    lab.shut_down_kernel()


def test_messages_sent_while_a_cell_runs_all_arrive_whole(lab):
    box = Box(lab, "busy.ipynb", "print('busy')\nwhile not Path('enough').exists(): time.sleep(0.01)")
    box.run_next_cell()
    expect(box.next_cell.locator(".jp-OutputArea-output")).to_have_text("busy")
    box.send("first", "second")
    box.field.press_sequentially("draft")
    (lab.root / "enough").touch()
    expect(box.entries).to_have_text(["first", "re first", "second", "re second"])
    expect(box.field).to_have_value("draft")
    lab.shut_down_kernel()
