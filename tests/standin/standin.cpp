// A stand-in "cuda:0" for a CUDA build of torch on a machine with no GPU. See standin.py.
//
// Tensors carry the real CUDA dispatch keys, and live in host memory. Each op's CUDA kernel is
// replaced by `Relay`, which applies CUDA's rules about devices, relabels the tensors as CPU ones,
// runs the CPU kernel and labels them back. All above the kernels is torch's own CUDA path.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace {
using at::Tensor;
using c10::Device;
using c10::Stream;
using Stack = torch::jit::Stack;

const Device GPU(c10::kCUDA, 0), HOST(c10::kCPU);
enum Flags { SAME_DEVICE = 1, TAKES_HOST_TENSORS = 2, SEEDED = 4, WIDEN = 8 };

void (*observer)(const char* op, const char* arguments, int64_t bytes) = nullptr;
at::Generator generator;
pid_t owner = 0;
bool poisoned = false;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream getNewStream(Device, int) const override { return getStream(GPU); }
  Stream exchangeStream(Stream) const override { return getStream(GPU); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Pinned final : c10::Allocator {
  static inline std::mutex lock;
  static inline std::set<const void*> blocks;
  static void release(void* block) {
    std::lock_guard<std::mutex> held(lock);
    blocks.erase(block);
    free(block);
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* block = aligned_alloc(64, bytes / 64 * 64 + 64);
    std::lock_guard<std::mutex> held(lock);
    blocks.insert(block);
    return {block, block, release, HOST};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
  static bool holds(const void* block) {
    std::lock_guard<std::mutex> held(lock);
    return blocks.count(block);
  }
} pinned;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex current_device() const override { return 0; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  void deviceSynchronize(c10::DeviceIndex) const override {}
  bool isPinnedPtr(const void* block) const override { return Pinned::holds(block); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator; }
};

struct Label : c10::TensorImpl {  // only to reach the protected member
  static void set(const Tensor& tensor, Device device) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    impl->_change_backend_component_keys(device);
    impl->*(&Label::device_opt_) = device;
    if (impl->has_storage()) set(impl->unsafe_storage(), device);
  }
  static void set(const c10::Storage& storage, Device device) {
    storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  }
};

template <class F>
void each_tensor(const c10::IValue& value, const F& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
}

bool is_half(c10::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

void swap_generators() {  // so that the device draws from a stream of its own
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor state = host.get_state();
  host.set_state(generator.get_state());
  generator.set_state(state);
}

// For the observer: arguments apart by ';', the tensors of a list by ','. A tensor is its dtype,
// then '@host' or '@pinned' if it is not on the device, and '0' if it has no dimensions.
std::string describe(c10::ArrayRef<c10::IValue> arguments) {
  std::string text;
  for (const c10::IValue& value : arguments) {
    if (value.isBool()) text += value.toBool() ? "true" : "false";
    each_tensor(value, [&](const Tensor& x) {
      text += c10::toString(x.scalar_type());
      if (!x.is_cuda()) text += Pinned::holds(x.storage().data()) ? "@pinned" : "@host";
      text += x.dim() ? "," : "0,";
    });
    text += ";";
  }
  return text;
}

// CUDA's fused optimisers refuse lists that differ in layout. The CPU's do not look.
void require_one_layout(c10::ArrayRef<c10::IValue> arguments, size_t lists) {
  auto first = arguments[0].toTensorVector();
  for (size_t list = 1; list < lists; ++list) {
    auto other = arguments[list].toTensorVector();
    for (size_t i = 0; i < other.size(); ++i) {
      bool same = other[i].dtype() == first[i].dtype() && other[i].is_non_overlapping_and_dense();
      for (int64_t d = 0; d < first[i].dim(); ++d)
        same &= first[i].size(d) == 1 || first[i].stride(d) == other[i].stride(d);
      TORCH_CHECK(same, "params, grads and state must have same dtype, device, and layout");
    }
  }
}

class Relay final : public c10::OperatorKernel {
 public:
  Relay(std::string name, int flags) : name_(std::move(name)), flags_(flags) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    if (!owner) owner = getpid();
    TORCH_CHECK(owner == getpid(), "Cannot re-initialize CUDA in forked subprocess (", name_, ")");
    TORCH_CHECK(!poisoned, "CUDA error: device-side assert triggered");
    const auto& formal = op.schema().arguments();
    Stack own(stack->end() - formal.size(), stack->end());
    stack->resize(stack->size() - formal.size());
    check(formal, own);
    std::string described = observer ? describe(own) : "";
    int64_t bytes = 0;
    {
      Relabelled relabelled(own, bytes);
      c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      if (flags_ & SEEDED) swap_generators();
      auto swap_back = c10::make_scope_exit([&] { if (flags_ & SEEDED) swap_generators(); });
      run(op, own);
      for (size_t i = 0; i < own.size(); ++i) {
        const c10::AliasInfo* alias = op.schema().returns()[i].alias_info();
        if (!alias || !alias->isWrite())  // else it is one of the arguments, of either device
          each_tensor(own[i], [&](const Tensor& x) { relabelled.add(x); });
        stack->push_back(own[i]);
      }
    }
    if (observer) observer(name_.c_str(), described.c_str(), bytes);
  }

 private:
  struct Relabelled {  // device tensors pass for the CPU's while this lives
    std::vector<Tensor> tensors;
    std::vector<c10::Storage> storages;
    int64_t& bytes;
    Relabelled(Stack& arguments, int64_t& bytes) : bytes(bytes) {
      for (c10::IValue& value : arguments) {
        each_tensor(value, [&](const Tensor& x) { if (x.is_cuda()) add(x); });
        if (value.isDevice() && value.toDevice().is_cuda()) value = HOST;
        if (value.isStorage()) storages.push_back(value.toStorage());
      }
      for (const Tensor& x : tensors) Label::set(x, HOST);
      for (const c10::Storage& x : storages) Label::set(x, HOST);
    }
    void add(const Tensor& x) {
      tensors.push_back(x);
      storages.push_back(x.storage());  // set_ may take it from the tensor
      bytes += std::min(x.nbytes(), x.storage().nbytes());
    }
    ~Relabelled() {
      for (const Tensor& x : tensors) Label::set(x, GPU);
      for (const c10::Storage& x : storages) Label::set(x, GPU);
    }
  };

  void check(const std::vector<c10::Argument>& formal, const Stack& given) const {
    for (size_t i = 0; i < given.size(); ++i) {
      TORCH_CHECK(!given[i].isGenerator() || given[i].toGenerator() == generator,
                  "Expected a 'cuda' device type for generator but found 'cpu' (", name_, ")");
      bool written = formal[i].alias_info() && formal[i].alias_info()->isWrite();
      bool any_host = flags_ & TAKES_HOST_TENSORS && (name_ == "aten::copy_" || formal[i].name() == "indices");
      each_tensor(given[i], [&](const Tensor& x) {
        bool scalar = x.dim() == 0 && !written && !(flags_ & SAME_DEVICE);
        TORCH_CHECK(x.is_cuda() || scalar || any_host,
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    "cuda:0 and cpu! (argument ", formal[i].name(), " of ", name_, ")");
      });
    }
    if (name_.starts_with("aten::_fused_adam")) require_one_layout(given, 4);
    if (name_.starts_with("aten::_fused_sgd")) require_one_layout(given, 3);
  }

  void run(const c10::OperatorHandle& op, Stack& own) const {
    c10::ScalarType back = at::kFloat;
    if (name_.ends_with("softmax") && own[2].toBool()) {  // half_to_float exists on CUDA alone
      own[0] = own[0].toTensor().to(at::kFloat), own[2] = false;
    } else if (name_.ends_with("softmax_backward_data") && own[0].toTensor().scalar_type() == at::kFloat) {
      back = own[3].toScalarType(), own[3] = at::kFloat;
    } else if (flags_ & WIDEN && is_half(own[0].toTensor().scalar_type())) {
      back = own[0].toTensor().scalar_type();  // half operands, fp32 sums, a rounded result
      for (c10::IValue& value : own)
        if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point()) {
          TORCH_CHECK(value.toTensor().scalar_type() == back, name_, ": expected scalar type ", back,
                      " but found ", value.toTensor().scalar_type());
          value = value.toTensor().to(at::kFloat);
        }
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &own);
    if (back != at::kFloat)
      for (c10::IValue& value : own)
        if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point())
          value = value.toTensor().to(back);
  }

  std::string name_;
  int flags_;
};
}  // namespace

extern "C" {
void standin_claim_device() {  // before torch first asks for its CUDA hooks
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); }, c10::REGISTRY_PREFERRED);
  c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)].store(new Guard());
}
void standin_set_generator(c10::GeneratorImpl* impl) {
  generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(impl));
}
void standin_relay(const char* name, const char* overload, int flags) {
  std::string whole = *overload ? std::string(name) + "." + overload : name;
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Relay>(whole, flags));
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      {name, overload}, c10::DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "standin"));
}
void standin_observe(decltype(observer) function) { observer = function; }
void standin_poison(bool on) { poisoned = on; }
}
