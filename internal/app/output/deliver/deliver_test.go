package deliver

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestTimeIsWrittenAsTheStandardLibraryWould(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		m := Message{note: note{unixNano: random.Int64() >> random.IntN(64)}}
		want := "x" + time.Unix(0, m.unixNano).UTC().Format("2006-01-02T15:04:05.000000000Z")
		if got := string(m.AppendTime([]byte("x"))); got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
	}
}

// flaky settles some of the messages of its first sessions, and then fails.
type flaky struct {
	random   *rand.Rand
	failures int
	settled  []uint64
}

func (f *flaky) Send(messages []*Message) error {
	for _, m := range messages {
		if f.failures == 0 || f.random.IntN(2) == 0 {
			f.settled = append(f.settled, m.Number())
			m.Confirm()
		}
	}
	if f.failures == 0 {
		return nil
	}
	f.failures--
	return errors.New("cut")
}

func (*flaky) Close() {}

func TestEachMessageIsSettledOnceAcrossSessions(t *testing.T) {
	session := &flaky{random: rand.New(rand.NewPCG(1, 1)), failures: 3}
	var events []string
	env := kind.Env{Common: kind.Common{QueueSize: 1e6}, Log: zap.NewNop(), Event: func(kind string) { events = append(events, kind) }}
	out := testutil.Must(New(&Endpoint{Unix: true}, env, func(context.Context, *Dialer) (Session, error) { return session, nil }))
	defer out.Close()
	w := out.(*output).writer
	w.messages = make([]Message, 100)
	var want []uint64
	for i := range w.messages {
		w.messages[i] = Message{number: uint64(i), verdict: queue.WriteError}
		w.pending = append(w.pending, &w.messages[i])
		want = append(want, uint64(i))
	}
	w.deliver()
	slices.Sort(session.settled)
	if len(w.pending) != 0 || !slices.Equal(session.settled, want) || !slices.Equal(events, []string{deliveryStopped, deliveryResumed}) {
		t.Errorf("%d are pending; settled %v; events %v", len(w.pending), session.settled, events)
	}
}

func TestAServersErrorLosesTheSecretThatItQuotes(t *testing.T) {
	d := &Dialer{secrets: secrets{credentials: Credentials{"alice", "hunter2"}}}
	if got := d.withoutSecrets(errors.New("bad password hunter2")).Error(); got != "bad password [secret]" {
		t.Error(got)
	}
}

func FuzzAddress(f *testing.F) {
	for _, seed := range []string{"Example.test:09092/a", "[::ffff:127.0.0.1]:1", "[fe80::1%lo]:1/a", "a:b@c:1/d", "//a:1", ":"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, target string) {
		var first, second Endpoint
		address, _, err := SplitTarget(target, "")
		if err != nil || first.ParseAddress(address, "") != nil {
			return
		}
		if err := second.ParseAddress(first.Address, ""); err != nil || second.Address != first.Address || strings.Contains(first.Address, "@") {
			t.Errorf("%q became %q, and then %q, %v", target, first.Address, second.Address, err)
		}
	})
}

func FuzzPassword(f *testing.F) {
	for _, seed := range []string{"a:b", "a:b:c", "a", ":b", "a:b\nc"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := ParsePassword(text); err == nil && (c.User+":"+c.Secret != text || c.User == "" || c.Secret == "") {
			t.Errorf("%q became %+v", text, c)
		}
	})
}
