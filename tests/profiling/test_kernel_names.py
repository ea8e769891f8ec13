import pytest

from autolayout.profiling.kernel_names import classify


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<__half, __half, float>(int)", "nchwToNhwcKernel"),
        ("void nhwcToNchwKernel<float, float, float, true, false>(int)", "nhwcToNchwKernel"),
        ("_ZN5cudnn3ops16nchwToNhwcKernelI6__halfS2_fLb0ELb1EEEvNS0_18nchw2nhwc_params_tE", "nchwToNhwcKernel"),
        ("??$nhwcToNchwKernel@MMM$00$0A@@ops@cudnn@@YAXHHHHPEBMPEAM@Z", "nhwcToNchwKernel"),
        ("batched_transpose_32x32_dword.kd", "batched_transpose_32x32_dword"),
        ("void cudnn::nchwToNhwc3To4Kernel<float>()", "nchwToNhwc3To4Kernel"),
        ("void nchwToFoldedNhwcKernel<float>()", "nchwToFoldedNhwcKernel"),
        ("void foldedNhwcToNchwKernel<float>()", "foldedNhwcToNchwKernel"),
        ("nchw2nhwcBooleanTranspose", "nchw2nhwcBooleanTranspose"),
        ("nhwc2nchwBooleanTranspose", "nhwc2nchwBooleanTranspose"),
    ],
)
def test_transposes(name, short):
    assert classify(name) == ("transpose", short)


@pytest.mark.parametrize(
    "name",
    [
        "transpose_NCHW2CNHW_V2_2D_WG_off64",
        "transpose_CNHW2NCHW_V1_1D_WG_float",
        "tensorTransformGeneric",
        "genericTranspose_kernel",
        "nhwcAddPaddingKernel",
        "nchwAddPaddingKernel",
        "nhwcSliceCKernel",
    ],
)
def test_other_layout_work(name):
    assert classify(f"void cudnn::{name}<float>(int)") == ("other_layout", name)


@pytest.mark.parametrize(
    "name",
    [
        "sm80_xmma_fprop_implicit_gemm_indexed_tf32f32_nhwckrsc_nchw_tilesize128x128x16",
        "cutlass_tensorop_s1688fprop_optimized_tf32_128x64_nhwc_align4",
        "igemm_fwd_gtcx3_nhwc_bf16_bx0",
        "void cudnn::bn_fw_tr_1C11_kernel_NCHW<float>()",
        "void at::native::max_pool_forward_nchw<float>()",
        "reduce_wgrad_nchw_helper",
        "void transpose_readWrite_alignment_kernel<float>()",
        "triton_poi_fused_transpose_3",
        "triton_poi_fused_batched_transpose_3",
        "void convertTensor_kernel<float>()",
        "volta_fp16_s884cudnn_fp16_256x128_ldg8_relu_f2f_exp_small_nhwc2nchw_tn_v1",
    ],
)
def test_look_alikes(name):
    assert classify(name) is None
