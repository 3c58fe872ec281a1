"""What the notebooks show. Text from users and models is always escaped. Nothing here imports torch."""

from forge_lab.widgets.benchmarks import figures_table, times_chart
from forge_lab.widgets.chat import ChatBox
from forge_lab.widgets.dashboard import Dashboard, compare_runs
from forge_lab.widgets.denoising import decision_map, player
from forge_lab.widgets.diff import diff_view, paste_box, report_view
from forge_lab.widgets.display import Table, picture
from forge_lab.widgets.tokens import label_view, token_view

__all__ = [
    "ChatBox",
    "Dashboard",
    "Table",
    "compare_runs",
    "decision_map",
    "diff_view",
    "figures_table",
    "label_view",
    "paste_box",
    "picture",
    "player",
    "report_view",
    "times_chart",
    "token_view",
]
