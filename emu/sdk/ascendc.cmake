# hccl-emu has no device compiler. This file is here because projects include it whether or not they have kernels.
function(ascendc_library name)
    message(FATAL_ERROR "hccl-emu cannot build the device code of '${name}'. Make it an ordinary library of host "
        "functions, launched with emuLaunchKernel from hccl_emu.h.")
endfunction()
