#include "go_asm.h"
#include "textflag.h"

// Only Z16 and above are used, which leaves the SSE state clean with no VZEROUPPER.
//
// SI completion, R8 frames, DI descriptor, R9 end of frames, R10 ports,
// R11 window, R12 port's offset, R13 flows ORed, R14 flows ANDed, DX frame.

#define CHECK_SHAPE \
	MOVQ      (R8), DX;                  \
	VMOVDQU64 (SI), Z21;                 \
	VPERMT2B  (DX)(R11*1), Z16, Z21;     \
	VPANDQ    Z18, Z21, Z21;             \
	VPSHUFB   Z17, Z21, Z22;             \
	VPSUBW    Z19, Z21, Z21;             \
	VPSUBW    Z22, Z21, Z21;             \
	VPCMPUW   $6, Z20, Z21, K1;          \
	KORTESTD  K1, K1;                    \
	JNE       done

// A ones' complement sum is all ones if it divides by 0xffff, which one
// multiplication by the inverse modulo 2^64 tells. The header is not all zeros.
#define CHECK_OUTER_SUM \
	MOVL  30(DX), AX;                \
	ADDQ  14(DX), AX;                \
	ADCQ  22(DX), AX;                \
	ADCQ  $0, AX;                    \
	IMULQ inverse<>(SB), AX;         \
	CMPQ  AX, quotient<>(SB);        \
	JA    done

#define FIND_FLOW(byAddress) \
	MOVWLZX (DX)(R12*1), AX;         \
	ROLW    $8, AX;                  \
	MOVWLZX (R10)(AX*2), AX;         \
	SUBL    $const_anyAddress, AX;   \
	JLT     byAddress

#define CHECK_ADDRESS(found) \
	ADDL  $const_anyAddress, AX;     \
	JEQ   done;                      \
	ANDL  $const_flowMask, AX;       \
	MOVQ  shape_dst4At(BX), CX;      \
	TESTQ CX, CX;                    \
	JEQ   done;                      \
	MOVL  (DX)(CX*1), CX;            \
	CMPL  CX, (R15)(AX*4);           \
	JEQ   found;                     \
	JMP   done

// The dword that holds the payload's length and the trailer's is summed whole;
// Z24 keeps only the length.
#define DESCRIBE(next) \
	VMOVDQU64 Y21, (DI);             \
	MOVQ      DX, (DI);              \
	MOVW      AX, 28(DI);            \
	VPANDD    Y24, Y21, Y21;         \
	VPADDD    Y21, Y23, Y23;         \
	ORL       AX, R13;               \
	ANDL      AX, R14;               \
	ADDQ      $64, SI;               \
	ADDQ      $32, DI;               \
	ADDQ      $8, R8;                \
	CMPQ      R8, R9;                \
	JNE       next;                  \
	JMP       done

DATA inverse<>(SB)/8, $0xfffefffefffeffff
GLOBL inverse<>(SB), RODATA|NOPTR, $8
DATA quotient<>(SB)/8, $0x0001000100010001
GLOBL quotient<>(SB), RODATA|NOPTR, $8

TEXT ·takeVector(SB), NOSPLIT, $0-72
	MOVQ         s+0(FP), BX
	MOVQ         cqes+8(FP), SI
	MOVQ         frames+16(FP), R8
	MOVQ         descs+24(FP), DI
	MOVQ         n+32(FP), R9
	MOVQ         ports+40(FP), R10
	LEAQ         (R8)(R9*8), R9
	MOVQ         shape_window(BX), R11
	MOVQ         shape_portAt(BX), R12
	VMOVDQU64    shape_pick(BX), Z16
	VMOVDQU64    shape_minus(BX), Z17
	VMOVDQU64    shape_mask(BX), Z18
	VMOVDQU64    shape_bias(BX), Z19
	VMOVDQU64    shape_limit(BX), Z20
	VPXORD       Y23, Y23, Y23
	MOVL         $0xffff, R14
	VPBROADCASTD R14, Y24
	XORL         R13, R13
	MOVQ         dst4+48(FP), R15
	CMPQ         shape_inGRE(BX), $0
	JNE          gre

	PCALIGN $32
plain:
	CHECK_SHAPE
	FIND_FLOW(plainByAddress)

plainFound:
	DESCRIBE(plain)

plainByAddress:
	CHECK_ADDRESS(plainFound)

	PCALIGN $32
gre:
	CHECK_SHAPE
	CHECK_OUTER_SUM
	FIND_FLOW(greByAddress)

greFound:
	DESCRIBE(gre)

greByAddress:
	CHECK_ADDRESS(greFound)

done:
	SUBQ          frames+16(FP), R8
	SHRQ          $3, R8
	MOVQ          R8, taken+56(FP)
	VEXTRACTI32X4 $1, Y23, X23
	VPEXTRD       $1, X23, AX
	MOVL          AX, bytes+64(FP)
	MOVW          R13, anyFlows+68(FP)
	MOVW          R14, allFlows+70(FP)
	RET
