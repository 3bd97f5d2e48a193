// As much of a CUDA device as autograd and indexing ask for when the tensors are fake.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

struct OneIdleDevice : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, 0); }
  Device exchangeDevice(Device) const override { return getDevice(); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getStream(Device device) const noexcept override { return getDefaultStream(device); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, OneIdleDevice);

// Hides torch's own function, if this library is loaded first.
const at::CUDAHooksInterface& at::detail::getCUDAHooks() {
  static struct : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
  } hooks;
  return hooks;
}
