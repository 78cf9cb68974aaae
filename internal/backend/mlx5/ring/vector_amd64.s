#include "go_asm.h"
#include "textflag.h"

// R8 counts up to 0, by 8 a packet, and indexes from the ends of the completions
// (SI), the frames (R9) and the descriptors (DI). DX is the frame, BX the shape,
// R10 ports, R12 the port's offset, R13 flows ORed and R14 flows ANDed.
#define START \
	MOVQ shape_portAt(BX), R12; \
	SHLQ $3, R8;                \
	ADDQ R8, R9;                \
	LEAQ (SI)(R8*8), SI;        \
	LEAQ (DI)(R8*4), DI;        \
	NEGQ R8;                    \
	XORL R13, R13;              \
	MOVL $0xffff, R14

// A ones' complement sum is all ones if it divides by 0xffff, which one
// multiplication by the inverse modulo 2^64 tells. The header is not all zeros.
#define CHECK_OUTER_SUM \
	MOVL  30(DX), AX;         \
	ADDQ  14(DX), AX;         \
	ADCQ  22(DX), AX;         \
	ADCQ  $0, AX;             \
	IMULQ inverse<>(SB), AX;  \
	CMPQ  AX, quotient<>(SB); \
	JA    done

#define FIND_FLOW \
	MOVBLZX (DX)(R12*1), AX;   \
	MOVBLZX 1(DX)(R12*1), R15; \
	MOVQ    (R10)(AX*8), AX;   \
	MOVWLZX (AX)(R15*2), AX

#define ADVANCE(flow, next) \
	MOVQ DX, (DI)(R8*4);     \
	MOVW flow, 28(DI)(R8*4); \
	ADDQ $8, R8;             \
	JNE  next;               \
	JMP  done

// The first loop needs no lookups, for as long as packets have the first one's
// port, which is in CX. The other arguments name labels.
#define LOOPS(CHECK, DESCRIBE, samePort, anyPort, lookup) \
	MOVQ    (R9)(R8*1), DX;  \
	FIND_FLOW;               \
	MOVL    AX, R13;         \
	MOVL    AX, R14;         \
	MOVWLZX (DX)(R12*1), CX; \
	PCALIGN $64;             \
samePort:                    \
	CHECK;                   \
	CMPW    CX, (DX)(R12*1); \
	JNE     lookup;          \
	DESCRIBE;                \
	ADVANCE(R13, samePort);  \
	PCALIGN $32;             \
anyPort:                     \
	CHECK;                   \
lookup:                      \
	FIND_FLOW;               \
	ORL     AX, R13;         \
	ANDL    AX, R14;         \
	DESCRIBE;                \
	ADVANCE(AX, anyPort)

// This loop gives the flow in R13 to each packet that passes CHECK. It must not
// begin with PCALIGN: Go's assembler never finishes if a jump leads straight to one.
#define ALIKE_LOOP(CHECK, DESCRIBE, next) \
	MOVL    R13, R14; \
	PCALIGN $64;      \
next:                 \
	CHECK;            \
	DESCRIBE;         \
	ADVANCE(R13, next)

DATA inverse<>(SB)/8, $0xfffefffefffeffff
GLOBL inverse<>(SB), RODATA|NOPTR, $8
DATA quotient<>(SB)/8, $0x0001000100010001
GLOBL quotient<>(SB), RODATA|NOPTR, $8

#define CHECK_512 \
	MOVQ      (R9)(R8*1), DX;        \
	VMOVDQU64 (SI)(R8*8), Z21;       \
	VPERMT2B  (DX)(R11*1), Z16, Z21; \
	VPANDQ    Z18, Z21, Z21;         \
	VPSHUFB   Z17, Z21, Z22;         \
	VPSUBW    Z19, Z21, Z21;         \
	VPSUBW    Z22, Z21, Z21;         \
	VPCMPUW   $6, Z20, Z21, K1;      \
	KORTESTD  K1, K1;                \
	JNE       done

#define CHECK_GRE_512 CHECK_512; CHECK_OUTER_SUM

// Y25 and Y26 are the first frame's two windows, and Y27 and Y28 their masks.
#define ALIKE_512 \
	VPXORD   12(DX), Y25, Y29;         \
	VPTESTMD Y27, Y29, K2;             \
	VPXORD   -30(DX)(R12*1), Y26, Y29; \
	VPTESTMD Y28, Y29, K3;             \
	KORTESTW K2, K3;                   \
	JNE      done

#define CHECK_ALIKE_512 CHECK_512; ALIKE_512
#define CHECK_GRE_ALIKE_512 CHECK_GRE_512; ALIKE_512

// The dword that holds the payload's length and the trailer's is summed whole;
// Y24 keeps only the length.
#define DESCRIBE_512 \
	VMOVDQU64 Y21, (DI)(R8*4); \
	VPANDD    Y24, Y21, Y21;   \
	VPADDD    Y21, Y23, Y23

// Only Z16 and above are used, which leaves the SSE state clean with no VZEROUPPER.
TEXT ·take512(SB), NOSPLIT, $0-72
	MOVQ         s+0(FP), BX
	MOVQ         cqes+8(FP), SI
	MOVQ         frames+16(FP), R9
	MOVQ         descs+24(FP), DI
	MOVQ         n+32(FP), R8
	MOVQ         ports+40(FP), R10
	START
	LEAQ         shape_wide(BX), AX
	MOVQ         program512_window(AX), R11
	VMOVDQU64    program512_pick(AX), Z16
	VMOVDQU64    program512_minus(AX), Z17
	VMOVDQU64    program512_mask(AX), Z18
	VMOVDQU64    program512_bias(AX), Z19
	VMOVDQU64    program512_limit(AX), Z20
	VPXORD       Y23, Y23, Y23
	VPBROADCASTD R14, Y24
	TESTQ        R10, R10
	JEQ          alike
	CMPQ         shape_inGRE(BX), $0
	JNE          gre
	LOOPS(CHECK_512, DESCRIBE_512, samePort, anyPort, lookup)

gre:
	LOOPS(CHECK_GRE_512, DESCRIBE_512, greSamePort, greAnyPort, greLookup)

alike:
	MOVWLZX   id+48(FP), R13
	MOVQ      (R9)(R8*1), DX
	VMOVDQU64 12(DX), Y25
	VMOVDQU64 -30(DX)(R12*1), Y26
	VMOVDQU64 (shape_alike+12)(BX), Y27
	VMOVDQU64 (shape_alike-30)(BX)(R12*1), Y28
	CMPQ      shape_inGRE(BX), $0
	JNE       greAlike
	ALIKE_LOOP(CHECK_ALIKE_512, DESCRIBE_512, nextAlike)

greAlike:
	ALIKE_LOOP(CHECK_GRE_ALIKE_512, DESCRIBE_512, greNextAlike)

done:
	SARQ          $3, R8
	ADDQ          n+32(FP), R8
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
	MOVQ         (R9)(R8*1), DX;                                                      \
	VPERMD       32(SI)(R8*8), Y2, Y0;                                                \
	VPBROADCASTD 2(DX)(R12*1), Y1;                                                    \
	VPBLENDD     $(BLEND_AT(const_wordUDP)|BLEND_AT(const_wordUDPAgain)), Y1, Y0, Y0; \
	VPBROADCASTD (DX)(R11*1), Y1;                                                     \
	VPBLENDD     $BLEND_AT(const_wordIPLen), Y1, Y0, Y0;                              \
	VPXOR        (SI)(R8*8), Y8, Y14;                                                 \
	VPAND        Y9, Y14, Y14;                                                        \
	VPXOR        12(DX), Y10, Y1;                                                     \
	VPAND        Y11, Y1, Y1;                                                         \
	VPOR         Y1, Y14, Y14

#define GATHER_GRE_256 \
	VPBROADCASTD 16(DX), Y1;                                    \
	VPBLENDD     $BLEND_AT(const_wordOuterLen), Y1, Y0, Y0;     \
	VPXOR        44(DX), Y15, Y1;                               \
	VPAND        (shape_narrow+program256_mask+64)(BX), Y1, Y1; \
	VPOR         Y1, Y14, Y14

#define COMPARE_256 \
	VPSHUFB  Y3, Y0, Y0;   \
	VPSHUFB  Y4, Y0, Y1;   \
	VPSUBW   Y5, Y0, Y0;   \
	VPSUBW   Y1, Y0, Y0;   \
	VPSUBUSW Y6, Y0, Y1;   \
	VPOR     Y1, Y14, Y14; \
	VPTEST   Y14, Y14;     \
	JNE      done

#define CHECK_256 GATHER_256; COMPARE_256
#define CHECK_GRE_256 GATHER_256; GATHER_GRE_256; COMPARE_256; CHECK_OUTER_SUM

// This compares the window that ends with the port. CX and R15 point to the
// first frame's and to its mask. The other window is checked with the fixed bytes.
#define ALIKE_256 \
	VMOVDQU -30(DX)(R12*1), Y1; \
	VPXOR   (CX), Y1, Y1;       \
	VPAND   (R15), Y1, Y1;      \
	VPOR    Y1, Y14, Y14

#define CHECK_ALIKE_256 GATHER_256; ALIKE_256; COMPARE_256
#define CHECK_GRE_ALIKE_256 GATHER_256; GATHER_GRE_256; ALIKE_256; COMPARE_256; CHECK_OUTER_SUM

#define DESCRIBE_256 \
	VPOR    Y7, Y0, Y0;     \
	VMOVDQU Y0, (DI)(R8*4); \
	VPAND   Y13, Y0, Y0;    \
	VPADDD  Y0, Y12, Y12

TEXT ·take256(SB), NOSPLIT, $0-72
	MOVQ     s+0(FP), BX
	MOVQ     cqes+8(FP), SI
	MOVQ     frames+16(FP), R9
	MOVQ     descs+24(FP), DI
	MOVQ     n+32(FP), R8
	MOVQ     ports+40(FP), R10
	START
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
	TESTQ    R10, R10
	JEQ      alike
	CMPQ     shape_inGRE(BX), $0
	JNE      gre
	LOOPS(CHECK_256, DESCRIBE_256, samePort, anyPort, lookup)

gre:
	LOOPS(CHECK_GRE_256, DESCRIBE_256, greSamePort, greAnyPort, greLookup)

alike:
	MOVWLZX id+48(FP), R13
	MOVQ    (R9)(R8*1), DX
	VMOVDQU (shape_alike+12)(BX), Y0
	VPOR    Y0, Y11, Y11                   // no fixed byte is a rule's field
	VPAND   12(DX), Y0, Y0
	VPOR    Y0, Y10, Y10
	LEAQ    -30(DX)(R12*1), CX
	LEAQ    (shape_alike-30)(BX)(R12*1), R15
	CMPQ    shape_inGRE(BX), $0
	JNE     greAlike
	CMPQ    R12, $(12+32-2)
	JA      farAlike
	ALIKE_LOOP(CHECK_256, DESCRIBE_256, nextAlike) // the first window holds every field

farAlike:
	ALIKE_LOOP(CHECK_ALIKE_256, DESCRIBE_256, farNextAlike)

greAlike:
	ALIKE_LOOP(CHECK_GRE_ALIKE_256, DESCRIBE_256, greNextAlike)

done:
	SARQ         $3, R8
	ADDQ         n+32(FP), R8
	MOVQ         R8, taken+56(FP)
	VEXTRACTI128 $1, Y12, X12
	VPEXTRD      $1, X12, AX
	MOVL         AX, bytes+64(FP)
	MOVW         R13, anyFlows+68(FP)
	MOVW         R14, allFlows+70(FP)
	VZEROUPPER
	RET
