#include "textflag.h"

// The frames' places in a turn, in the order that unpacking turns into 0, 1, 2, 3.
DATA order<>+0(SB)/8, $0
DATA order<>+8(SB)/8, $2
DATA order<>+16(SB)/8, $1
DATA order<>+24(SB)/8, $3
GLOBL order<>(SB), RODATA|NOPTR, $32

// Swaps the bytes of a segment's length, key and address.
DATA swap<>+0(SB)/8, $0x0405060700010203
DATA swap<>+8(SB)/8, $0x08090a0b0c0d0e0f
GLOBL swap<>(SB), RODATA|NOPTR, $16

// Four frames a turn. Y0 has their lengths and the key, Y2 their addresses.
TEXT ·pointVector(SB), NOSPLIT, $0-56
	MOVQ           segments+0(FP), DI
	MOVQ           frames+8(FP), SI
	MOVQ           n+16(FP), CX
	VPBROADCASTQ   addr+24(FP), Y2
	VPBROADCASTQ   stride+32(FP), Y3
	VBROADCASTSS   lkey+40(FP), Y4
	VPMULUDQ       order<>(SB), Y3, Y0
	VPADDQ         Y0, Y2, Y2
	VPSLLQ         $2, Y3, Y3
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
	VPXOR       Y6, Y0, Y1
	VPTEST      Y7, Y1
	JNE         done
	VPBLENDD    $0xaa, Y4, Y0, Y0
	VPUNPCKHQDQ Y2, Y0, Y1
	VPUNPCKLQDQ Y2, Y0, Y0
	VPSHUFB     Y5, Y0, Y0
	VPSHUFB     Y5, Y1, Y1
	VMOVDQU     Y0, (DI)
	VMOVDQU     Y1, 32(DI)
	VPADDQ      Y3, Y2, Y2
	ADDQ        $64, DI
	ADDQ        $4, AX
	CMPQ        AX, CX
	JLE         next

done:
	MOVQ AX, ret+48(FP)
	VZEROUPPER
	RET
