package mlx5

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/host"
)

// ErrUntrusted says what limits a virtual function, which cannot ask whether it is trusted.
var ErrUntrusted = errors.New("this is a virtual function, which gets other addresses' frames only if its host trusts it (there: ip link set PF vf N trust on)")

// Probe reads a card's capabilities without changing anything. The error, if
// any, says why the driver could not run on it.
func Probe(k sys.Kernel, card *discover.Card) (uverbs.Caps, error) {
	verbs, err := openVerbs(k, card, false)
	if err != nil {
		return uverbs.Caps{}, withFix(err)
	}
	return verbs.Caps, errors.Join(missing(&verbs.Caps), unix.Close(verbs.AsyncFD), verbs.Close())
}

func missing(c *uverbs.Caps) error {
	switch {
	case !c.Ethernet:
		return errors.New("the port is in InfiniBand mode; switch it with mlxconfig set LINK_TYPE_P1=ETH")
	case !c.DynamicUAR:
		return errors.New("the kernel cannot allocate doorbell pages on demand; use Linux 5.8 or later")
	case !c.CQEVersion1:
		return errors.New("the card lacks version 1 completions; update its firmware")
	case !c.Toeplitz || c.MaxTable == 0:
		return errors.New("the card offers no Toeplitz RSS for raw Ethernet; turn dual-port RoCE mode off, or update its firmware")
	}
	return nil
}

func (d *Device) checkCaps() error {
	c := &d.verbs.Caps
	if err := missing(c); err != nil {
		return err
	}
	o := &d.opts
	o.NoMultiPacket = o.NoMultiPacket || !c.MultiPacket
	o.NoEndPadding = o.NoEndPadding || !c.EndPadding
	o.InlineSend = !o.NoInlineSend && (o.InlineSend || d.inliningPays())
	d.offered(&o.InlineSend, !o.NoMultiPacket, "inline sends, which need multi-packet sends")
	d.offered(&o.CQECompression, c.Compression, "CQE compression")
	d.offered(&o.StridingRQ, c.Striding && d.card.Physical.MTU < ring.StridingBuffer/4, "striding receive queues")
	if most := min(c.MaxReceive, c.MaxCQ); d.cfg.RingSize > most {
		return fmt.Errorf("a ring of %d frames is more than the card's %d; use a smaller one", d.cfg.RingSize, most)
	}
	if most := min(c.MaxSendBlocks/ring.BlocksPerFrame(c.MinInline, o.InlineSend), c.MaxCQ); d.cfg.SendSize > most {
		return fmt.Errorf("a send ring of %d frames is more than the card's %d; use a smaller one", d.cfg.SendSize, most)
	}
	return nil
}

// inliningPays reports whether the tiles could send more than the 70 million packets
// a second that a card fetches by pointer. On BlueField-3 inlining is reported slower.
func (d *Device) inliningPays() bool {
	const fewestTiles, blueField3 = 4, 0xa2dc
	c := &d.verbs.Caps
	fits := d.cfg.SendSize*ring.BlocksPerFrame(c.MinInline, true) <= c.MaxSendBlocks
	return d.cfg.Tiles >= fewestTiles && c.Part != blueField3 && !d.opts.NoMultiPacket && fits
}

// ClockOffset returns how far a card's own clock is ahead of the host's.
func ClockOffset(k sys.Kernel, card *discover.Card) (offset time.Duration, err error) {
	verbs, err := openVerbs(k, card, false)
	if err != nil {
		return 0, withFix(err)
	}
	defer func() { err = errors.Join(err, unix.Close(verbs.AsyncFD), verbs.Close()) }()
	if !verbs.Clock {
		return 0, errors.New("the kernel offers no clock page")
	}
	clock, err := verbs.MapClock()
	if err != nil {
		return 0, err
	}
	err = verbs.FollowHost(clock)
	if err == nil {
		offset = clock.Offset()
	}
	return offset, errors.Join(err, verbs.UnmapClock(clock))
}

// offered turns off an option that the card lacks.
func (d *Device) offered(option *bool, has bool, name string) {
	if *option && !has {
		*option = false
		d.info.Warnings = append(d.info.Warnings, "the card does not offer "+name)
	}
}

// withFix adds the usual cure to the kernel's refusal of a command.
func withFix(err error) error {
	var e *uverbs.Error
	if !errors.As(err, &e) {
		return err
	}
	opening := e.Subject == uverbs.DeviceNode
	pins := e.Subject == uverbs.MemoryRegion
	var fix string
	switch {
	case opening && e.Err == unix.ENOENT:
		fix = "run modprobe ib_uverbs; in a container, pass /dev/infiniband through"
	case opening && (e.Err == unix.EACCES || e.Err == unix.EPERM):
		fix = "this user needs to read and write that node, from the network namespace that owns the device"
	case pins && e.Err == unix.EPERM, !opening && e.Err == unix.ENOMEM && e.Subject != uverbs.FlowRule:
		fix = "the memlock limit is too low: raise it (ulimit -l unlimited, or LimitMEMLOCK=infinity), or grant CAP_IPC_LOCK"
	case e.Err == unix.EPERM:
		fix = "this needs CAP_NET_RAW, outside any user namespace: run as root, or setcap cap_net_raw,cap_ipc_lock+ep on the program"
	case e.Err == unix.EEXIST:
		return fmt.Errorf("%w: another process has the same rule on this card (%w)", host.ErrInUse, err)
	case e.Err == unix.ENOTTY, e.Err == unix.EPROTONOSUPPORT:
		fix = "the kernel lacks this uverbs ioctl; use Linux 5.8 or later"
	case e.Err == unix.EIO:
		fix = "the card has failed or was removed; see dmesg"
	default:
		return err
	}
	return fmt.Errorf("%w: %s", err, fix)
}
