#include "go_asm.h"
#include "textflag.h"

// SI completion, R8 frames, DI descriptor, R9 end of frames, R10 ports, R15 dst4,
// BX shape, R12 port's offset, R13 flows ORed, R14 flows ANDed, DX frame.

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

#define ADVANCE(next) \
	MOVQ DX, (DI);                   \
	MOVW AX, 28(DI);                 \
	ORL  AX, R13;                    \
	ANDL AX, R14;                    \
	ADDQ $64, SI;                    \
	ADDQ $32, DI;                    \
	ADDQ $8, R8;                     \
	CMPQ R8, R9;                     \
	JNE  next;                       \
	JMP  done

DATA inverse<>(SB)/8, $0xfffefffefffeffff
GLOBL inverse<>(SB), RODATA|NOPTR, $8
DATA quotient<>(SB)/8, $0x0001000100010001
GLOBL quotient<>(SB), RODATA|NOPTR, $8

#define CHECK_512 \
	MOVQ      (R8), DX;              \
	VMOVDQU64 (SI), Z21;             \
	VPERMT2B  (DX)(R11*1), Z16, Z21; \
	VPANDQ    Z18, Z21, Z21;         \
	VPSHUFB   Z17, Z21, Z22;         \
	VPSUBW    Z19, Z21, Z21;         \
	VPSUBW    Z22, Z21, Z21;         \
	VPCMPUW   $6, Z20, Z21, K1;      \
	KORTESTD  K1, K1;                \
	JNE       done

// The dword that holds the payload's length and the trailer's is summed whole;
// Y24 keeps only the length.
#define DESCRIBE_512 \
	VMOVDQU64 Y21, (DI);             \
	VPANDD    Y24, Y21, Y21;         \
	VPADDD    Y21, Y23, Y23

// Only Z16 and above are used, which leaves the SSE state clean with no VZEROUPPER.
TEXT ·take512(SB), NOSPLIT, $0-72
	MOVQ         s+0(FP), BX
	MOVQ         cqes+8(FP), SI
	MOVQ         frames+16(FP), R8
	MOVQ         descs+24(FP), DI
	MOVQ         n+32(FP), R9
	MOVQ         ports+40(FP), R10
	MOVQ         dst4+48(FP), R15
	LEAQ         (R8)(R9*8), R9
	MOVQ         shape_portAt(BX), R12
	LEAQ         shape_wide(BX), AX
	MOVQ         program512_window(AX), R11
	VMOVDQU64    program512_pick(AX), Z16
	VMOVDQU64    program512_minus(AX), Z17
	VMOVDQU64    program512_mask(AX), Z18
	VMOVDQU64    program512_bias(AX), Z19
	VMOVDQU64    program512_limit(AX), Z20
	VPXORD       Y23, Y23, Y23
	MOVL         $0xffff, R14
	VPBROADCASTD R14, Y24
	XORL         R13, R13
	CMPQ         shape_inGRE(BX), $0
	JNE          gre

	PCALIGN $32
plain:
	CHECK_512
	FIND_FLOW(plainByAddress)

plainFound:
	DESCRIBE_512
	ADVANCE(plain)

plainByAddress:
	CHECK_ADDRESS(plainFound)

	PCALIGN $32
gre:
	CHECK_512
	CHECK_OUTER_SUM
	FIND_FLOW(greByAddress)

greFound:
	DESCRIBE_512
	ADVANCE(gre)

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

#define BLEND_AT(at) (1<<(at/4))

// Y0 gets the words, and Y14 the bits that are not as they should be.
#define GATHER_256 \
	MOVQ         (R8), DX;                                                      \
	VPERMD       32(SI), Y2, Y0;                                                \
	VPBROADCASTD 2(DX)(R12*1), Y1;                                              \
	VPBLENDD     $(BLEND_AT(const_wordUDP)|BLEND_AT(const_wordUDPAgain)), Y1, Y0, Y0;   \
	VPBROADCASTD (DX)(R11*1), Y1;                                               \
	VPBLENDD     $BLEND_AT(const_wordIPLen), Y1, Y0, Y0;                            \
	VPXOR        (SI), Y8, Y14;                                                 \
	VPAND        Y9, Y14, Y14;                                                  \
	VPXOR        12(DX), Y10, Y1;                                               \
	VPAND        Y11, Y1, Y1;                                                   \
	VPOR         Y1, Y14, Y14

#define GATHER_GRE_256 \
	VPBROADCASTD 16(DX), Y1;                                   \
	VPBLENDD     $BLEND_AT(const_wordOuterLen), Y1, Y0, Y0;        \
	VPXOR        44(DX), Y15, Y1;                              \
	VPAND        (shape_narrow+program256_mask+64)(BX), Y1, Y1; \
	VPOR         Y1, Y14, Y14

#define CHECK_256 \
	VPSHUFB  Y3, Y0, Y0;             \
	VPSHUFB  Y4, Y0, Y1;             \
	VPSUBW   Y5, Y0, Y0;             \
	VPSUBW   Y1, Y0, Y0;             \
	VPSUBUSW Y6, Y0, Y1;             \
	VPOR     Y1, Y14, Y14;           \
	VPTEST   Y14, Y14;               \
	JNE      done

#define DESCRIBE_256 \
	VPOR    Y7, Y0, Y0;              \
	VMOVDQU Y0, (DI);                \
	VPAND   Y13, Y0, Y0;             \
	VPADDD  Y0, Y12, Y12

TEXT ·take256(SB), NOSPLIT, $0-72
	MOVQ     s+0(FP), BX
	MOVQ     cqes+8(FP), SI
	MOVQ     frames+16(FP), R8
	MOVQ     descs+24(FP), DI
	MOVQ     n+32(FP), R9
	MOVQ     ports+40(FP), R10
	MOVQ     dst4+48(FP), R15
	LEAQ     (R8)(R9*8), R9
	MOVQ     shape_portAt(BX), R12
	LEAQ     shape_narrow(BX), AX
	MOVQ     program256_ipLenAt(AX), R11
	VMOVDQU  program256_gather(AX), Y2
	VMOVDQU  program256_pick(AX), Y3
	VMOVDQU  program256_minus(AX), Y4
	VMOVDQU  program256_bias(AX), Y5
	VMOVDQU  program256_limit(AX), Y6
	VMOVDQU  program256_constants(AX), Y7
	VMOVDQU  program256_want(AX), Y8
	VMOVDQU  program256_mask(AX), Y9
	VMOVDQU  (program256_want+32)(AX), Y10
	VMOVDQU  (program256_mask+32)(AX), Y11
	VMOVDQU  (program256_want+64)(AX), Y15
	VPXOR    Y12, Y12, Y12
	VPCMPEQD Y13, Y13, Y13
	VPSRLD   $16, Y13, Y13
	MOVL     $0xffff, R14
	XORL     R13, R13
	CMPQ     shape_inGRE(BX), $0
	JNE      gre

	PCALIGN $32
plain:
	GATHER_256
	CHECK_256
	FIND_FLOW(plainByAddress)

plainFound:
	DESCRIBE_256
	ADVANCE(plain)

plainByAddress:
	CHECK_ADDRESS(plainFound)

	PCALIGN $32
gre:
	GATHER_256
	GATHER_GRE_256
	CHECK_256
	CHECK_OUTER_SUM
	FIND_FLOW(greByAddress)

greFound:
	DESCRIBE_256
	ADVANCE(gre)

greByAddress:
	CHECK_ADDRESS(greFound)

done:
	SUBQ         frames+16(FP), R8
	SHRQ         $3, R8
	MOVQ         R8, taken+56(FP)
	VEXTRACTI128 $1, Y12, X12
	VPEXTRD      $1, X12, AX
	MOVL         AX, bytes+64(FP)
	MOVW         R13, anyFlows+68(FP)
	MOVW         R14, allFlows+70(FP)
	VZEROUPPER
	RET
