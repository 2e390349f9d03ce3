"""The names by which a config asks for a LitServe or KServe model, and that model's settings."""

LITSERVE, KSERVE = "litserve", "kserve"
HOSTED = (LITSERVE, KSERVE)

API_INDEX = "inferlane.api_index"
CLASS_NAME = "inferlane.model_class_name"
SCRIPT_ARGUMENTS = "inferlane.script_args"
SETTINGS = (API_INDEX, "inferlane.arrays", CLASS_NAME, "inferlane.kserve_payload", SCRIPT_ARGUMENTS)
ONLY_FOR_HOSTED = "unless the model is a LitServe or KServe one"
