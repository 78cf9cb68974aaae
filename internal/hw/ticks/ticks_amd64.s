#include "textflag.h"

TEXT ·Now(SB), NOSPLIT, $0-8
	RDTSC
	SHLQ $32, DX
	ORQ  DX, AX
	MOVQ AX, ret+0(FP)
	RET

// The counter runs at the processor's nominal 1 to 5 GHz.
TEXT ·Brief(SB), NOSPLIT, $0-8
	MOVQ $8192, ret+0(FP)
	RET
