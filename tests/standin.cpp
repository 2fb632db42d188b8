// The C++ half of the pretend accelerator; standin.py says what it is for.
//
// torch keeps one device type, PrivateUse1, for vendors. We register host memory as that device,
// and run each operator with the CPU's kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

namespace {
using at::Tensor;
using c10::Device;
constexpr auto KIND = c10::DeviceType::PrivateUse1;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);
thread_local c10::DeviceIndex current = 0;  // per thread, as on CUDA
thread_local int inside = 0;                // above 0 while the fallback makes copies of its own
std::atomic<int64_t> live{0}, peak{0};      // bytes

// Memory

struct Block {
  void* data;
  size_t size;
};

struct Allocator : c10::Allocator {
  static void release(void* p) {
    auto b = (Block*)p;
    live -= b->size;
    c10::free_cpu(b->data);
    delete b;
  }

  c10::DataPtr allocate(size_t size) override {
    auto b = new Block{c10::alloc_cpu(size), size};
    if (size) std::memset(b->data, 0xff, size);  // NaN, so reading unset memory shows
    peak = std::max<int64_t>(peak, live += size);
    return {b->data, b, release, Device(KIND, current)};
  }

  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
} allocator;
REGISTER_ALLOCATOR(KIND, &allocator)

// Pinned memory is ordinary host memory, which we know by its having this allocator.
struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return c10::GetAllocator(c10::kCPU)->allocate(size); }

  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
} pinned;

// Devices, streams and events. All work is done at once, so there is nothing to wait for.

void note_wait(const char* why) {
  static auto op = c10::Dispatcher::singleton()
                       .findSchemaOrThrow("standin::note_wait", "")
                       .typed<void(std::string_view)>();
  if (!inside) op.call(why);
}

struct Guard : c10::impl::NoOpDeviceGuardImpl<KIND> {
  Device exchangeDevice(Device d) const override {
    auto was = getDevice();
    setDevice(d);
    return was;
  }

  Device getDevice() const override { return Device(KIND, current); }

  void setDevice(Device d) const override { uncheckedSetDevice(d); }

  void uncheckedSetDevice(Device d) const noexcept override {
    if (d.has_index()) current = d.index();
  }

  c10::DeviceIndex deviceCount() const noexcept override { return 8; }

  c10::Stream getStream(Device d) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, d.has_index() ? d : getDevice());
  }

  c10::Stream getDefaultStream(Device d) const override { return getStream(d); }

  c10::Stream getNewStream(Device d, int) const override { return getStream(d); }

  c10::Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }

  c10::Stream exchangeStream(c10::Stream s) const noexcept override { return s; }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}

  void block(void*, const c10::Stream&) const override {}

  bool queryEvent(void*) const override { return true; }

  void synchronizeEvent(void*) const override {}

  void synchronizeDevice(c10::DeviceIndex) const override { note_wait("synchronize"); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
    auto fresh = allocator.allocate(size);
    if (auto kept = std::min(size, storage.nbytes()))
      std::memcpy(fresh.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(size);
  }
};

auto hooks = new Hooks;
bool registered = (at::RegisterPrivateUse1HooksInterface(hooks), true);

// The few operators that every device must have

Tensor as_cpu(const Tensor& t) {  // the same memory
  if (t.is_cpu()) return t;
  auto options = t.options().device(c10::kCPU);
  TORCH_CHECK(!t.numel() || t.storage().nbytes(), "this tensor's storage has been freed");
  return at::from_blob(
      t.data_ptr(), t.sizes(), t.strides(), [keep = t.storage()](void*) {}, options);
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& t, c10::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (t.sizes() == size) return t;
  t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t need = (t.storage_offset() + t.numel()) * t.itemsize();
  if (need > t.storage().nbytes()) hooks->resizePrivateUse1Bytes(t.storage(), need);
  return t;
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  // DDP copies from gloo's result, which is a CPU view of the same memory. NCCL's would not be.
  bool crosses = from.is_cpu() != to.is_cpu() && from.numel() && from.data_ptr() != to.data_ptr();
  if (crosses && !non_blocking) note_wait(to.is_cpu() ? "to host" : "to device");
  bool is_unpinned = from.is_cpu() && from.storage().allocator() != &pinned;
  if (crosses && non_blocking && is_unpinned) note_wait("unpinned");  // as on Ascend, not on CUDA
  as_cpu(to).copy_(as_cpu(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy(from, resize(to, from.sizes(), {}), true);
}

c10::Scalar item(const Tensor& t) {
  note_wait("item");
  return as_cpu(t).item();
}

Tensor& set_storage(Tensor& t, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                    c10::IntArrayRef stride) {
  auto impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  impl->set_storage_offset(offset);
  return t;
}

// Any other operator runs on the CPU. Like CUDA, we first refuse a mix of devices.

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto check = [&](const c10::IValue& v) {
    if (!v.isTensor() || !v.toTensor().defined()) return;
    auto& t = v.toTensor();
    TORCH_CHECK(!t.is_cpu() || t.dim() == 0, "Expected all tensors to be on the same device, in ",
                op.operator_name());
  };
  if (op.operator_name().name.find("index") == std::string::npos)  // CUDA takes CPU indices too
    for (auto& v : torch::jit::last(*stack, op.schema().arguments().size()))
      if (v.isList())
        for (auto& one : v.toListRef()) check(one);
      else
        check(v);
  // A result whose size or value the host needs, as from nonzero or equal. Indexing has that tag
  // too, but waits only if it is by a mask, which we don't count.
  bool by_data =
      op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  if (by_data && op.operator_name().name != "aten::index") note_wait("result");
  ++inside;
  auto leave = c10::make_scope_exit([] { --inside; });
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY(standin, m) {
  m.def("as_cpu(Tensor t) -> Tensor",
        torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, as_cpu));
  m.def("note_wait(str why) -> ()");
  m.def("memory(bool reset) -> int[]", [](bool reset) {
    if (reset) peak = live.load();
    return std::vector<int64_t>{live, peak};
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("_local_scalar_dense", item);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("record_stream", [](Tensor&, c10::Stream) {});
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
}  // namespace
