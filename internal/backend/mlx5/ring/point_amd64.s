#include "textflag.h"

// Swaps the bytes of a segment's length, key and address.
DATA swap<>+0(SB)/8, $0x0405060700010203
DATA swap<>+8(SB)/8, $0x08090a0b0c0d0e0f
GLOBL swap<>(SB), RODATA|NOPTR, $16

// Four frames a turn, loaded in the order that unpacking turns into 0, 1, 2, 3.
// Y0 has their lengths and the key, Y2 their addresses.
TEXT ·putSegmentsVector(SB), NOSPLIT, $0-48
	MOVQ           segments+0(FP), DI
	MOVQ           frames+8(FP), SI
	MOVQ           buffers+16(FP), BX
	MOVQ           n+24(FP), CX
	VBROADCASTSS   lkey+32(FP), Y4
	VBROADCASTI128 swap<>(SB), Y5
	VPBROADCASTB   4(SI), Y6
	MOVQ           $0xff00000000, AX // an offload's byte
	VMOVQ          AX, X7
	VPBROADCASTQ   X7, Y7
	XORL           AX, AX
	SUBQ           $4, CX
	JLT            done

	PCALIGN $32
next:
	VPERMQ      $0xd8, (SI)(AX*8), Y0
	VPERMQ      $0xd8, (BX)(AX*8), Y2
	VPXOR       Y6, Y0, Y1
	VPTEST      Y7, Y1
	JNE         done
	VPSRLQ      $48, Y0, Y1 // the offsets
	VPADDQ      Y1, Y2, Y2
	VPBLENDD    $0xaa, Y4, Y0, Y0
	VPUNPCKHQDQ Y2, Y0, Y1
	VPUNPCKLQDQ Y2, Y0, Y0
	VPSHUFB     Y5, Y0, Y0
	VPSHUFB     Y5, Y1, Y1
	VMOVDQU     Y0, (DI)
	VMOVDQU     Y1, 32(DI)
	ADDQ        $64, DI
	ADDQ        $4, AX
	CMPQ        AX, CX
	JLE         next

done:
	MOVQ AX, ret+40(FP)
	VZEROUPPER
	RET
