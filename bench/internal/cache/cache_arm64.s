#include "textflag.h"

TEXT ·Evict(SB), NOSPLIT, $0-16
	MOVD addr+0(FP), R0
	MOVD size+8(FP), R1
	ADD  R0, R1
	AND  $-64, R0

next:
	DC  CIVAC, R0
	ADD $64, R0
	CMP R1, R0
	BLO next
	RET

TEXT ·Wait(SB), NOSPLIT, $0-0
	DSB $15
	RET
