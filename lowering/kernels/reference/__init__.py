"""The kernels in plain torch: for any dtype and device, and for the other kernels to be tested against."""
