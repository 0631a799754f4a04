from opgraft.inputs.generated.values import Ends as Ends
from opgraft.inputs.generated.values import Ranges as Ranges
from opgraft.inputs.generated.values import parse_ranges as parse_ranges
