// Every operator. OPGRAFT_OPERATOR(name) stands for the function describe_name.
OPGRAFT_OPERATOR(mask_target)
OPGRAFT_OPERATOR(thresholded_relu)
OPGRAFT_OPERATOR(thresholded_relu_grad)
OPGRAFT_OPERATOR(pyramid_roi_align)
OPGRAFT_OPERATOR(fixed_nms)
OPGRAFT_OPERATOR(paste_masks)
OPGRAFT_OPERATOR(winograd_conv)
OPGRAFT_OPERATOR(gemm_conv)
