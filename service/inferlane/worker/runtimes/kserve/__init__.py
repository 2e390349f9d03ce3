"""The `kserve` backend: hosts a `kserve.Model`, a `KFModel` or a pytorchserver folder."""
