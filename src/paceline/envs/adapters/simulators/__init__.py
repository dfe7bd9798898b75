"""Robot simulators, each brought to the form that `DeviceAdapter` takes. Only `names` is free of torch."""
