// Package tap shows a running daemon's packets to a client of its control socket.
//
// The daemon answers the command with a pipe, into which it writes pcapng as a
// pcap output would. When the client says stop, or enough packets have come, it
// closes the pipe and sends the counts.
package tap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/control"
	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/pcap"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/app/output/record"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/tile"
)

// Command is the name of the control command.
const Command = "tap"

const (
	typeAttached = "attached" // has the pipe
	typeStop     = "stop"
	typeCounts   = "counts"

	queueSize = 8 << 20
	// drainTimeout is how long a tap that is stopped has to read what is queued.
	drainTimeout = time.Second
)

// A Request says which packets a tap wants.
type Request struct {
	Rule    *flow.Rule `json:"rule,omitempty"` // nil for all
	Dropped bool       `json:"dropped,omitempty"`
	Count   int64      `json:"count,omitempty"` // 0 for no limit
}

// Counts say what became of the packets that a tap wanted.
type Counts struct {
	Shown uint64 `json:"shown"`
	// Lost are those for which the tap was too slow.
	Lost uint64 `json:"lost"`
	// DaemonStopped says that this is why the tap has ended.
	DaemonStopped bool `json:"daemon_stopped,omitempty"`
	// ReaderLeft says that the client's own reader has, as head does. Lost then
	// includes what came afterwards.
	ReaderLeft bool `json:"-"`
}

// A Server serves the taps of one engine.
type Server struct {
	engine  *engine.Engine
	log     *zap.Logger
	closed  chan struct{}
	serving sync.RWMutex // each tap holds it for reading
}

// NewServer returns a server that costs the engine nothing until a tap attaches.
func NewServer(e *engine.Engine, log *zap.Logger) *Server {
	return &Server{engine: e, log: log, closed: make(chan struct{})}
}

// Close ends the taps, and waits until they have their counts. The engine must have closed.
func (s *Server) Close() error {
	close(s.closed)
	s.serving.Lock()
	defer s.serving.Unlock()
	return nil
}

// Serve is the control.Handler of Command.
func (s *Server) Serve(ctx context.Context, c *control.Conn, m control.Message) error {
	s.serving.RLock()
	defer s.serving.RUnlock()
	var request Request
	if err := m.Decode(&request); err != nil {
		return err
	}
	if request.Count < 0 {
		return fmt.Errorf("the count is %d and must not be negative", request.Count)
	}
	port, err := s.portOf(request.Rule)
	if err != nil {
		return err
	}
	reader, pipe, err := os.Pipe()
	if err != nil {
		return err
	}
	defer pipe.Close()
	defer reader.Close()
	t, err := newSession(ctx, request, pipe)
	if err != nil {
		return err
	}

	taps := make([]*loop.Tap, len(seam.Tiles(s.engine)))
	for id := range taps {
		taps[id] = t.newTap(id, newFilter(request.Rule, port))
	}
	t.queue.Commit()
	s.onEachTile(func(id int, tile *loop.Tile) { tile.AddTap(taps[id]) })
	s.log.Info("a tap has attached")
	err = errors.Join(c.Send(typeAttached, nil, int(reader.Fd())), reader.Close())
	var counts Counts
	if err == nil {
		counts.DaemonStopped = s.await(c, t)
	}
	s.onEachTile(func(id int, tile *loop.Tile) { tile.RemoveTap(taps[id]) })

	err = errors.Join(err, pipe.SetWriteDeadline(time.Now().Add(drainTimeout)), t.queue.Close(), pipe.Close())
	stats := t.queue.Stats()
	counts.Shown = stats.Sent
	for _, n := range stats.Drops {
		counts.Lost += n
	}
	s.log.Info("a tap has left", zap.Uint64("shown", counts.Shown), zap.Uint64("lost", counts.Lost))
	if err != nil {
		return err
	}
	return c.Send(typeCounts, counts)
}

// portOf returns the port that a rule names, or anyPort.
func (s *Server) portOf(rule *flow.Rule) (int, error) {
	if rule == nil || rule.Interface == "" {
		return anyPort, nil
	}
	var names []string
	for _, p := range s.engine.Info().Ports {
		names = append(names, p.Interface)
	}
	port := slices.Index(names, rule.Interface)
	if port < 0 {
		return 0, fmt.Errorf("the rule has if=%s, and its interfaces are %q; name one of those, or none", rule.Interface, names)
	}
	return port, nil
}

// onEachTile returns once every tile has run a command, or will run nothing more.
func (s *Server) onEachTile(command func(id int, t *loop.Tile)) {
	select {
	case <-s.closed:
		return
	default:
	}
	for id, t := range seam.Tiles(s.engine) {
		select {
		case <-t.Do(func() { command(id, t) }):
		case <-s.closed:
			return
		}
	}
}

// await returns when the tap is to end.
func (s *Server) await(c *control.Conn, t *session) (daemonStopped bool) {
	c.Timeout = 0
	stop := make(chan struct{})
	go func() { // until the connection closes
		m, _ := c.Receive() // a client that has gone stops its tap too
		m.CloseFiles()
		close(stop)
	}()
	// The last packets of a count wait for their reader, however slow it is.
	var poll <-chan time.Time
	for complete := t.complete; ; {
		select {
		case <-stop:
			return false
		case <-s.closed:
			return true
		case <-complete:
			complete = nil
			poll = time.Tick(10 * time.Millisecond)
		case <-poll:
			if t.queue.Stats().Queued == 0 {
				return false
			}
		}
	}
}

// A session is the queue.Writer of one tap.
type session struct {
	*pcap.Writer
	request  Request
	queue    *queue.Queue[pcap.Note]
	taken    atomic.Int64  // only if there is a count
	complete chan struct{} // closed once the count is reached
}

// pastCount is not among the queue's reasons, as such a packet is not wanted.
var pastCount = queue.NewReason("past_count")

func newSession(ctx context.Context, request Request, pipe *os.File) (*session, error) {
	// The client is told of its losses. They are no fault of the daemon's, for its log.
	env := kind.Env{Common: kind.Common{QueueSize: queueSize}, Stdout: pipe, Log: zap.NewNop(), Files: new(file.Registry)}
	w, err := pcap.NewWriter(ctx, env, record.Settings{Path: file.Stdout})
	if err != nil {
		return nil, err
	}
	t := &session{Writer: w, request: request, complete: make(chan struct{})}
	t.queue = queue.New(t, env)
	w.Output = t.queue
	return t, nil
}

func (t *session) newTap(tileID int, f *filter) *loop.Tap {
	ring := t.queue.Ring(tileID)
	return &loop.Tap{Dropped: t.request.Dropped, See: func(b *loop.Batch, port int) {
		if t.request.Count == 0 || t.taken.Load() < t.request.Count {
			ring.Add((*tile.Batch)(b), f.choose(b.Descs(), port), nil)
		}
	}}
}

// Encode counts a packet only once it has a place in the queue.
func (t *session) Encode(c *queue.Chunk[pcap.Note], b *tile.Batch, i int, _ *string) queue.Reason {
	if t.request.Count > 0 {
		taken := t.taken.Add(1)
		if taken > t.request.Count {
			return pastCount
		}
		if taken == t.request.Count {
			close(t.complete)
		}
	}
	comment := ""
	if t.request.Dropped {
		comment = drop.Reason(queue.Descs(b)[i].Flow).String()
	}
	t.EncodeWithComment(c, b, i, comment)
	return queue.Sent
}
