"""Moved to `nodes`."""

from opgraft.operators.base.nodes import MIN_IR_VERSION as MIN_IR_VERSION
from opgraft.operators.base.nodes import MIN_OPSET as MIN_OPSET
from opgraft.operators.base.nodes import Call as Call
from opgraft.operators.base.nodes import attach as attach
from opgraft.operators.base.nodes import remove_standard_forms as remove_standard_forms
from opgraft.operators.base.nodes import standard_function as standard_function
from opgraft.operators.base.nodes import used_operators as used_operators
from opgraft.operators.base.nodes import write_standard_forms as write_standard_forms
