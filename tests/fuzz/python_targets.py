"""Every Python target by name. Each is made from a scratch folder."""

from tests.fuzz import stored_files
from tests.fuzz.answers import ToolCalls

TARGETS = {**stored_files.TARGETS, "tool_calls": ToolCalls}
