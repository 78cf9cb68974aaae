#include "textflag.h"

TEXT ·Evict(SB), NOSPLIT, $0-16
	MOVQ addr+0(FP), AX
	MOVQ size+8(FP), CX
	ADDQ AX, CX
	ANDQ $-64, AX

next:
	CLFLUSHOPT (AX)
	ADDQ       $64, AX
	CMPQ       AX, CX
	JB         next
	RET

TEXT ·Wait(SB), NOSPLIT, $0-0
	MFENCE
	RET
