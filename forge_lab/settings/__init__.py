"""Each job's settings, declared once. Nothing here imports torch, so the command line starts quickly."""

from forge_lab.settings.base import Settings
from forge_lab.settings.benchmark import BenchmarkSettings
from forge_lab.settings.convert import ConvertSettings, ReadSettings
from forge_lab.settings.doctor import DoctorSettings
from forge_lab.settings.evaluate import ChatSettings, EvalSettings, ReplySettings
from forge_lab.settings.fim import FimSettings
from forge_lab.settings.generate import AnswerSettings, GenerateSettings, SampleSettings
from forge_lab.settings.launch import LaunchSettings
from forge_lab.settings.migrate import MigrateSettings
from forge_lab.settings.notebook import NotebookSettings
from forge_lab.settings.qat import ExportSettings, QatSettings
from forge_lab.settings.training import PretrainSettings, TrainSettings
from forge_lab.settings.tune import TuneSettings

__all__ = [
    "AnswerSettings",
    "BenchmarkSettings",
    "ChatSettings",
    "ConvertSettings",
    "DoctorSettings",
    "EvalSettings",
    "ExportSettings",
    "FimSettings",
    "GenerateSettings",
    "LaunchSettings",
    "MigrateSettings",
    "NotebookSettings",
    "PretrainSettings",
    "QatSettings",
    "ReadSettings",
    "ReplySettings",
    "SampleSettings",
    "Settings",
    "TrainSettings",
    "TuneSettings",
]
