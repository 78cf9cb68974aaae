#include "go_asm.h"
#include "textflag.h"

// R8 counts up to 0, by 8 a packet, and indexes from the ends of these arrays:
//
//	SI completions, and CX those to prefetch
//	R9 frames, and R15 those to prefetch
//	DI descriptors
//
// DX is the frame, R10 ports, R11 and R12 the offsets of the IP length and the
// port, and BX the last byte of a received packet's completion. R13 is the flows
// ORed and R14 the flows ANDed.
//
// Y3 to Y7 are the program. The pattern is in Y8 and Y9 for the completion, in Y10
// and Y11 for the frame's first window, in Y15 and Y2 for the second, and on the
// stack for the third. Y12 sums the payloads' lengths, which Y13 masks.

#define IN_FRAME(window) (const_firstWindow+(window-1)*const_windowSize)
#define FIXED(part, window) (shape_program+program_fixed+part+window*const_windowSize)(AX)
#define BLEND_AT(at) (1<<(at/4))

// From the port, the window that ends with UDP's header.
#define LAST_WINDOW (6-const_windowSize)

// Y0 gets the words, and Y14 the bits that are not as they should be.
#define GATHER \
	MOVQ           (R9)(R8*1), DX;                                                   \
	MOVQ           (8*const_aheadBy )(R15)(R8*1), AX;                                \
	PREFETCHT0     (AX);                                                             \
	PREFETCHT0     (CX)(R8*8);                                                       \
	CMPB           BX, cqe_opOwn(SI)(R8*8);                                          \
	JNE            done;                                                             \
	VBROADCASTI128 const_wordsAt(SI)(R8*8), Y0;                                      \
	VPBLENDD       $BLEND_AT(const_wordIPLen), -const_wordIPLen(DX)(R11*1), Y0, Y0;  \
	VPXOR          (SI)(R8*8), Y8, Y14;                                              \
	VPAND          Y9, Y14, Y14;                                                     \
	VPXOR          IN_FRAME(1)(DX), Y10, Y1;                                         \
	VPAND          Y11, Y1, Y1;                                                      \
	VPOR           Y1, Y14, Y14

#define UDP_LENGTH \
	VPBLENDD $BLEND_AT(const_wordUDP), (2-const_wordUDP)(DX)(R12*1), Y0, Y0

// Longer headers may reach into the frame's second cache line.
#define SECOND_WINDOW(window) \
	PREFETCHT0   5(AX)(R12*1);                                                        \
	VPBROADCASTD 2(DX)(R12*1), Y1;                                                    \
	VPBLENDD     $(BLEND_AT(const_wordUDP)|BLEND_AT(const_wordChecksum)), Y1, Y0, Y0; \
	VPXOR        window, Y15, Y1;                                                     \
	VPAND        Y2, Y1, Y1;                                                          \
	VPOR         Y1, Y14, Y14

#define THIRD_WINDOW \
	VMOVDQU IN_FRAME(3)(DX), Y1; \
	VPXOR   0(SP), Y1, Y1;     \
	VPAND   32(SP), Y1, Y1;     \
	VPOR    Y1, Y14, Y14

// A ones' complement sum is all ones if it divides by 0xffff, which one
// multiplication by the inverse modulo 2^64 tells. The header is not all zeros.
#define OUTER_HEADER \
	VPBROADCASTD 16(DX), Y1;                                \
	VPBLENDD     $BLEND_AT(const_wordOuterLen), Y1, Y0, Y0; \
	MOVL         30(DX), AX;                                \
	ADDQ         14(DX), AX;                                \
	ADCQ         22(DX), AX;                                \
	ADCQ         $0, AX;                                    \
	IMULQ        inverse<>(SB), AX;                         \
	CMPQ         AX, quotient<>(SB);                        \
	JA           done

DATA inverse<>(SB)/8, $0xfffefffefffeffff
GLOBL inverse<>(SB), RODATA|NOPTR, $8
DATA quotient<>(SB)/8, $0x0001000100010001
GLOBL quotient<>(SB), RODATA|NOPTR, $8

// The outer datagram must fill its IP packet.
#define OUTER_DATAGRAM \
	MOVWLZX 38(DX), AX; \
	ROLW    $8, AX;     \
	ADDL    $20, AX;    \
	ROLW    $8, AX;     \
	CMPW    AX, 16(DX); \
	JNE     done

#define COMPARE \
	VPSHUFB  Y3, Y0, Y0;   \
	VPSHUFB  Y4, Y0, Y1;   \
	VPSUBW   Y5, Y0, Y0;   \
	VPSUBW   Y1, Y0, Y0;   \
	VPSUBUSW Y6, Y0, Y1;   \
	VPOR     Y1, Y14, Y14; \
	VPTEST   Y14, Y14;     \
	JNE      done

#define TUNNEL GATHER; SECOND_WINDOW(IN_FRAME(2)(DX)); OUTER_HEADER

#define CHECK_NEAR GATHER; UDP_LENGTH; COMPARE
#define CHECK_IPV6 GATHER; SECOND_WINDOW(LAST_WINDOW(DX)(R12*1)); COMPARE
#define CHECK_GRE TUNNEL; COMPARE; VPOR Y7, Y0, Y0
#define CHECK_UDP_TUNNEL TUNNEL; THIRD_WINDOW; OUTER_DATAGRAM; COMPARE; VPOR Y7, Y0, Y0

// The word that holds the payload's length and the trailer's is masked and summed.
#define DESCRIBE \
	VMOVDQU Y0, (DI)(R8*4); \
	VPAND   Y13, Y0, Y0;    \
	VPADDD  Y0, Y12, Y12;   \
	MOVQ    DX, (DI)(R8*4)

// The last two arguments name labels. No jump may lead straight to a PCALIGN, or
// Go's assembler never finishes.
#define LOOPS(CHECK, alike, anyPort) \
	TESTQ   R10, R10;           \
	JNE     anyPort;            \
	PCALIGN $64;                \
alike:                          \
	CHECK;                      \
	DESCRIBE;                   \
	ADDQ    $8, R8;             \
	JNE     alike;              \
	JMP     done;               \
anyPort:                        \
	CHECK;                      \
	DESCRIBE;                   \
	MOVBLZX (DX)(R12*1), AX;    \
	MOVBLZX 1(DX)(R12*1), DX;   \
	MOVQ    (R10)(AX*8), AX;    \
	MOVWLZX (AX)(DX*2), AX;     \
	ORL     AX, R13;            \
	ANDL    AX, R14;            \
	MOVW    AX, 28(DI)(R8*4);   \
	ADDQ    $8, R8;             \
	JNE     anyPort;            \
	JMP     done

// ALIKE adds to a window's pattern the first frame's bits under the mask s.alike.
// No fixed bit is among those.
#define ALIKE(alike, frame, want, mask) \
	VMOVDQU alike, Y0;      \
	VPOR    Y0, mask, mask; \
	VPAND   frame, Y0, Y0;  \
	VPOR    Y0, want, want

#define ALIKE_IN(window, want, mask) ALIKE((shape_alike+IN_FRAME(window))(AX), IN_FRAME(window)(DX), want, mask)

TEXT ·takeVector(SB), NOSPLIT, $64-80
	MOVQ s+0(FP), AX
	MOVQ ahead+8(FP), DX
	MOVQ cqes+16(FP), SI
	MOVQ frames+24(FP), R9
	MOVQ descs+32(FP), DI
	MOVQ from+40(FP), R8
	MOVQ to+48(FP), BX
	MOVQ ports+56(FP), R10
	MOVQ lookahead_cqes(DX), CX
	MOVQ lookahead_frames(DX), R15
	SHLQ $3, R8
	SHLQ $3, BX
	ADDQ BX, R9
	ADDQ BX, R15
	LEAQ (SI)(BX*8), SI
	LEAQ (CX)(BX*8), CX
	SUBQ R8, BX
	LEAQ (DI)(BX*4), DI
	NEGQ BX
	MOVQ BX, R8
	MOVQ (shape_program+program_ipLenAt)(AX), R11
	MOVQ shape_portAt(AX), R12
	XORL R13, R13
	MOVL $0xffff, R14
	MOVB cqe_opOwn(SI)(R8*8), BX
	ANDL $0x0f, BX
	ORL  $(const_cqeReceived<<4), BX

	VMOVDQU FIXED(pattern_want, 0), Y8
	VMOVDQU FIXED(pattern_mask, 0), Y9
	VMOVDQU FIXED(pattern_want, 1), Y10
	VMOVDQU FIXED(pattern_mask, 1), Y11
	VMOVDQU FIXED(pattern_want, 2), Y15
	VMOVDQU FIXED(pattern_mask, 2), Y2
	VMOVDQU FIXED(pattern_want, 3), Y3
	VMOVDQU FIXED(pattern_mask, 3), Y4
	TESTQ   R10, R10
	JNE     start
	MOVQ    (R9)(R8*1), DX
	ALIKE_IN(1, Y10, Y11)
	CMPB    shape_loop(AX), $const_loopIPv6
	JB      start
	JA      tunnelled
	ALIKE((shape_alike+LAST_WINDOW)(AX)(R12*1), LAST_WINDOW(DX)(R12*1), Y15, Y2)
	JMP     start

tunnelled:
	ALIKE_IN(2, Y15, Y2)
	ALIKE_IN(3, Y3, Y4)

start:
	VMOVDQU  Y3, 0(SP)
	VMOVDQU  Y4, 32(SP)
	VMOVDQU  (shape_program+program_pick)(AX), Y3
	VMOVDQU  (shape_program+program_minus)(AX), Y4
	VMOVDQU  (shape_program+program_bias)(AX), Y5
	VMOVDQU  (shape_program+program_limit)(AX), Y6
	VMOVDQU  (shape_program+program_encap)(AX), Y7
	VPXOR    Y12, Y12, Y12
	VPCMPEQD Y13, Y13, Y13
	VPSRLD   $16, Y13, Y13
	MOVBLZX  shape_loop(AX), AX
	CMPL     AX, $const_loopIPv6
	JEQ      ipv6
	CMPL     AX, $const_loopGRE
	JEQ      gre
	JA       udpTunnel
	LOOPS(CHECK_NEAR, nearAlike, nearAnyPort)

ipv6:
	LOOPS(CHECK_IPV6, ipv6Alike, ipv6AnyPort)

gre:
	LOOPS(CHECK_GRE, greAlike, greAnyPort)

udpTunnel:
	LOOPS(CHECK_UDP_TUNNEL, tunnelAlike, tunnelAnyPort)

done:
	SARQ         $3, R8
	ADDQ         to+48(FP), R8
	SUBQ         from+40(FP), R8
	MOVQ         R8, taken+64(FP)
	VEXTRACTI128 $1, Y12, X12
	VPEXTRD      $1, X12, AX
	MOVL         AX, bytes+72(FP)
	MOVW         R13, anyFlows+76(FP)
	MOVW         R14, allFlows+78(FP)
	VZEROUPPER
	RET
