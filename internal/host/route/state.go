package route

// A State says whether a port can carry a flow.
type State uint8

// The states.
const (
	// Unknown: the answer is not in yet, or it is that the flow leaves another way.
	Unknown State = iota
	Ready
	// Confirming: the kernel must send something, so that it checks on the next
	// hop. The next call will say Ready.
	Confirming
	// Dead: the next hop has failed to answer ARP or neighbour discovery.
	Dead
)
