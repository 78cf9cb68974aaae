#include "textflag.h"

// Each 64-bit lane of Y0 sums whole lanes, with wrapping, and that of Y1 their
// high halves. The sum of the low halves is then Y0 less Y1 shifted up.
TEXT ·sumVector(SB), NOSPLIT, $0-32
	MOVQ  b_base+0(FP), SI
	MOVQ  b_len+8(FP), CX
	ADDQ  SI, CX
	VPXOR Y0, Y0, Y0
	VPXOR Y1, Y1, Y1

next:
	VMOVDQU (SI), Y2
	VMOVDQU 32(SI), Y3
	VPSRLQ  $32, Y2, Y4
	VPSRLQ  $32, Y3, Y5
	VPADDQ  Y2, Y3, Y2
	VPADDQ  Y4, Y5, Y4
	VPADDQ  Y2, Y0, Y0
	VPADDQ  Y4, Y1, Y1
	ADDQ    $64, SI
	CMPQ    SI, CX
	JB      next

	VPSLLQ       $32, Y1, Y2
	VPSUBQ       Y2, Y0, Y0
	VPADDQ       Y1, Y0, Y0
	VEXTRACTI128 $1, Y0, X1
	VPADDQ       X1, X0, X0
	VPSHUFD      $0x4e, X0, X1
	VPADDQ       X1, X0, X0
	VMOVQ        X0, ret+24(FP)
	VZEROUPPER
	RET
