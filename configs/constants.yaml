measured_devices: []
measured_frameworks: []
factors: {}
