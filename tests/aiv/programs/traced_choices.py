"""A plain kernel with attributes, a collective that runs as an AIV kernel, and one that falls back."""

import emu

comm = emu.world(expansion_mode="AIV")
dev = emu.device()
dev.default_stream.set_qos(emu.QosConfig(mpam_id=127, qos=7), engine_type=emu.QosEngineType.HCCL)
dev.default_stream.launch(print, attributes={"schem_mode": 1})
x = dev.zeros(8)
comm.all_reduce(x, x)
comm.all_reduce(x, x, "prod")
