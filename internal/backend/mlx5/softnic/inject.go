package softnic

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// A Call is a kind of system call. Closing and unmapping cannot fail, so they
// are not among them.
type Call string

// The calls.
const (
	ListLinks        Call = "list links"
	WatchLinks       Call = "watch links"
	DialNetlink      Call = "dial netlink"
	NetlinkDevices   Call = "netlink devices"
	NetlinkStats     Call = "netlink statistics"
	OpenDevice       Call = "open"
	MapMemory        Call = "mmap memory"
	MapUAR           Call = "mmap UAR"
	MapClock         Call = "mmap clock"
	MapTimer         Call = "mmap timer"
	ReadStatistics   Call = "ethtool statistics"
	GetContext       Call = "GET_CONTEXT"
	QueryDevice      Call = "QUERY_DEVICE"
	QueryPort        Call = "QUERY_PORT"
	AllocPD          Call = "ALLOC_PD"
	DeallocPD        Call = "DEALLOC_PD"
	AllocUAR         Call = "UAR_OBJ_ALLOC"
	DestroyUAR       Call = "UAR_OBJ_DESTROY"
	RegMR            Call = "REG_MR"
	DeregMR          Call = "DEREG_MR"
	CreateChannel    Call = "CREATE_COMP_CHANNEL"
	CreateCQ         Call = "CREATE_CQ"
	DestroyCQ        Call = "DESTROY_CQ"
	CreateQP         Call = "CREATE_QP"
	QueryQP          Call = "QUERY_QP"
	ModifyQP         Call = "MODIFY_QP"
	DestroyQP        Call = "DESTROY_QP"
	CreateWQ         Call = "CREATE_WQ"
	ModifyWQ         Call = "MODIFY_WQ"
	DestroyWQ        Call = "DESTROY_WQ"
	CreateTable      Call = "CREATE_RWQ_IND_TBL"
	DestroyTable     Call = "DESTROY_RWQ_IND_TBL"
	CreateFlow       Call = "CREATE_FLOW"
	DestroyFlow      Call = "DESTROY_FLOW"
	CreateMatcher    Call = "FLOW_MATCHER_CREATE"
	DestroyMatcher   Call = "FLOW_MATCHER_DESTROY"
	AllocFlowCounter Call = "DEVX ALLOC_FLOW_COUNTER"
	QueryFlowCounter Call = "DEVX QUERY_FLOW_COUNTER"
	AllocCounters    Call = "DEVX ALLOC_Q_COUNTER"
	FreeCounters     Call = "DEVX_OBJ_DESTROY"
	AttachCounters   Call = "DEVX MODIFY_RQ"
	QueryCounters    Call = "DEVX QUERY_Q_COUNTER"

	// These narrow another call, for Refuse.
	RegRelaxedMR       Call = "REG_MR with relaxed ordering"
	CreateInnerRSS     Call = "CREATE_QP with inner hashing"
	CreateLoopbackRSS  Call = "CREATE_QP with self-loopback"
	CreateCompressedCQ Call = "CREATE_CQ with compression"
	CreateStridingWQ   Call = "CREATE_WQ with strides"
	GetDEVXContext     Call = "GET_CONTEXT with DEVX"
)

type injection struct {
	calls     int
	failing   map[int]unix.Errno
	refused   map[Call]unix.Errno
	holdSends bool
}

// enter counts a call, and returns the failure that was ordered for it.
func (in *injection) enter(call Call) error {
	in.calls++
	if errno := in.failing[in.calls]; errno != 0 {
		return errno
	}
	return in.refusal(call)
}

func (in *injection) refusal(call Call) error {
	if errno := in.refused[call]; errno != 0 {
		return errno
	}
	return nil
}

// Calls returns how many calls have been made since New.
func (c *Card) Calls() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.calls
}

// FailCall makes the nth call since New fail. The first is 1.
func (c *Card) FailCall(n int, errno unix.Errno) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failing == nil {
		c.failing = map[int]unix.Errno{}
	}
	c.failing[n] = errno
}

// Refuse makes every call of a kind fail. An errno of 0 ends that.
func (c *Card) Refuse(call Call, errno unix.Errno) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.refused == nil {
		c.refused = map[Call]unix.Errno{}
	}
	c.refused[call] = errno
}

// SetOutOfBuffer sets the port's drop counter.
func (c *Card) SetOutOfBuffer(n uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outOfBuffer = n
}

// HoldSends stops the card from fetching send entries, or lets it go on.
func (c *Card) HoldSends(hold bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holdSends = hold
}

// FailReceiveQueue stops a tile's receive queue, with an event, and flushes its
// entries. Until it is reset, its packets are dropped. Like the next three, it
// panics if the tile has no such queue.
func (c *Card) FailReceiveQueue(tile int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	q := queueOf[*workQueue](c, tile)
	q.fail()
	q.flush()
}

// SkipReceiveEntry uses up a tile's next receive entry with no completion, as only
// a faulty card would.
func (c *Card) SkipReceiveEntry(tile int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if q := queueOf[*workQueue](c, tile); q.hasRoom(0) {
		q.advance()
	}
}

// FailSendQueue stops a tile's send queue, with an event. Its next entry gets
// an error completion, and the rest are flushed.
func (c *Card) FailSendQueue(tile int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	queueOf[*sendQueue](c, tile).fail(syndromeOperation)
}

// OverrunCQ breaks a tile's receive completion queue for good, with an event.
func (c *Card) OverrunCQ(tile int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	q := queueOf[*workQueue](c, tile).cq
	q.closeBlock()
	q.overrun()
}

// OverrunSendCQ does the same to its send completion queue.
func (c *Card) OverrunSendCQ(tile int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	queueOf[*sendQueue](c, tile).cq.overrun()
}

// queueOf takes the nth UAR of the newest context for tile n, which stays true
// when a queue is rebuilt.
func queueOf[Q interface{ page() *uar }](c *Card, tile int) Q {
	for i := len(c.contexts) - 1; i >= 0; i-- {
		ctx := c.contexts[i]
		for _, o := range ctx.objects {
			if q, ok := o.(Q); ok && tile < len(ctx.uars) && q.page() == ctx.uars[tile] {
				return q
			}
		}
	}
	panic(fmt.Sprintf("softnic: tile %d has no such queue", tile))
}

// Remove takes the RDMA device away, as unloading its driver does. Each context
// gets a fatal event, loses its objects and answers EIO for good, except that
// the core's destroy commands still succeed (rdma_lookup_get_uobject).
func (c *Card) Remove() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove()
}

func (c *Card) remove() {
	c.removed = true
	for len(c.contexts) > 0 {
		c.contexts[0].report(0, eventDeviceFatal)
		c.contexts[0].release()
	}
}

// Restore brings the device back, under the next device index.
func (c *Card) Restore() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.removed && !c.closed {
		c.removed = false
		c.deviceIndex++
	}
}
