import onnxruntime as ort

import opgraft


def session(model, *, library):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if library:
        options.register_custom_ops_library(opgraft.ort_library())
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
