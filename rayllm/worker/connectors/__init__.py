"""Where KV blocks go when they leave the device, and come from: host memory, or a worker of another replica."""
