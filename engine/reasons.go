package engine

// The reasons why a received packet was not delivered, which are the keys of
// [Stats.Drops]. Later releases may add more.
const (
	DropOutOfBuffer  = "out_of_buffer" // an mlx5 ring was full
	DropSocketBuffer = "socket_buffer" // a socket's buffer was full
	DropXDPRing      = "xdp_ring"      // an AF_XDP ring was full

	DropTooLong        = "too_long"      // the frame did not fit in its buffer
	DropReceiveError   = "receive_error" // the device or the kernel reported an error
	DropTruncated      = "truncated"     // the frame is shorter than its headers say
	DropMalformed      = "malformed"
	DropFragment       = "fragment"
	DropNotUDP         = "not_udp"
	DropBadIPChecksum  = "bad_ip_checksum"
	DropBadUDPChecksum = "bad_udp_checksum"
	DropBadGREChecksum = "bad_gre_checksum"
	DropNoFlow         = "no_flow" // no rule takes it

	DropHandlerPanic = "handler_panic"
	DropReaderFull   = "reader_full" // a PacketConn's read buffer was full
	DropShed         = "shed"        // its handler called Batch.Shed
)

// The reasons why a packet was not sent, which are the keys of [Stats.SendDrops].
const (
	SendDropQueueFull   = "queue_full"
	SendDropTooLarge    = "too_large"
	SendDropUnreachable = "unreachable"
	SendDropError       = "send_error" // the device or the kernel refused it later
)
