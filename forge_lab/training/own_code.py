from forge_lab.models.custom_code import Description as Description
from forge_lab.models.custom_code import edits as edits
