// A TensorRT plugin for ONNX Runtime's QuickGelu, which TensorRT's ONNX parser does not know.
#include <NvInfer.h>
#include <dlfcn.h>
#include <string>

using namespace nvinfer1;

__global__ void quickGelu(float const* x, float* y, int count)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = x[i] / (1 + expf(-1.702f * x[i]));
}

struct QuickGelu : IPluginV2DynamicExt
{
    char const* getPluginType() const noexcept override { return "QuickGelu"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    int32_t getNbOutputs() const noexcept override { return 1; }
    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    void destroy() noexcept override { delete this; }
    IPluginV2DynamicExt* clone() const noexcept override { return new QuickGelu; }
    size_t getSerializationSize() const noexcept override { return 1; }
    void serialize(void* buffer) const noexcept override { *static_cast<char*>(buffer) = 0; }
    DataType getOutputDataType(int32_t, DataType const*, int32_t) const noexcept override { return DataType::kFLOAT; }
    DimsExprs getOutputDimensions(int32_t, DimsExprs const* in, int32_t, IExprBuilder&) noexcept override { return in[0]; }
    void configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*, int32_t) noexcept override {}
    size_t getWorkspaceSize(PluginTensorDesc const*, int32_t, PluginTensorDesc const*, int32_t) const noexcept override { return 0; }

    bool supportsFormatCombination(int32_t at, PluginTensorDesc const* tensors, int32_t, int32_t) noexcept override
    {
        return tensors[at].type == DataType::kFLOAT && tensors[at].format == TensorFormat::kLINEAR;
    }

    int32_t enqueue(PluginTensorDesc const* in, PluginTensorDesc const*, void const* const* inputs, void* const* outputs,
        void*, cudaStream_t stream) noexcept override
    {
        int count = 1;
        for (int axis = 0; axis < in[0].dims.nbDims; ++axis) count *= in[0].dims.d[axis];
        quickGelu<<<(count + 255) / 256, 256, 0, stream>>>(static_cast<float const*>(inputs[0]), static_cast<float*>(outputs[0]), count);
        return cudaGetLastError();
    }
};

struct Creator : IPluginCreator
{
    PluginFieldCollection fields{0, nullptr};

    // It registers with the TensorRT that the process has loaded, so that it need not be linked to one.
    Creator()
    {
        void* library = dlopen(("libnvinfer.so." + std::to_string(NV_TENSORRT_MAJOR)).c_str(), RTLD_LAZY);
        reinterpret_cast<IPluginRegistry* (*) ()>(dlsym(library, "getPluginRegistry"))()->registerCreator(*this, "");
    }

    char const* getPluginName() const noexcept override { return "QuickGelu"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    PluginFieldCollection const* getFieldNames() noexcept override { return &fields; }
    IPluginV2* createPlugin(char const*, PluginFieldCollection const*) noexcept override { return new QuickGelu; }
    IPluginV2* deserializePlugin(char const*, void const*, size_t) noexcept override { return new QuickGelu; }
};

static Creator* creator = new Creator;
