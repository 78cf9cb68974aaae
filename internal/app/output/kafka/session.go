package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/millrace-io/millrace/internal/app/output/deliver"
)

// metadataMinAge is how soon a partition's new leader is looked for. The library's
// five seconds would fill a queue.
const metadataMinAge = 250 * time.Millisecond

// A session is one idempotent producer. The library reconnects within it, and brokers
// discard what it repeats, so it is kept through an outage.
type session struct {
	ctx    context.Context
	client *kgo.Client
	close  func()

	records []record
	text    []byte // the records' keys and headers
}

type record struct {
	kgo.Record
	headers [3]kgo.RecordHeader
	err     error
}

func (c *config) connect(ctx context.Context, d *deliver.Dialer) (deliver.Session, error) {
	options := []kgo.Opt{
		kgo.SeedBrokers(c.endpoint.Address),
		kgo.ClientID("millrace"),
		kgo.Dialer(func(ctx context.Context, _, address string) (net.Conn, error) { return dial(ctx, d, address) }),
		kgo.WithHooks(reporter{ctx, d}),
		kgo.DefaultProduceTopic(c.topic),
		kgo.AllowAutoTopicCreation(), // if the broker allows it
		kgo.ManualFlushing(),
		kgo.MetadataMinAge(metadataMinAge),
		kgo.DisableClientMetrics(),
	}
	if c.mechanism != "" {
		options = append(options, kgo.SASL(mechanism(c.mechanism, d)))
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return nil, err
	}
	s := &session{ctx: ctx, client: client, close: sync.OnceFunc(client.Close)}
	context.AfterFunc(ctx, s.close) // which fails the records that are in flight
	if err := client.Ping(ctx); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func dial(ctx context.Context, d *deliver.Dialer, address string) (net.Conn, error) {
	conn, err := d.Dial(ctx, address)
	config := d.TLS(address)
	if err != nil || config == nil {
		return conn, err
	}
	ctx, cancel := context.WithTimeout(ctx, deliver.ConnectTimeout)
	defer cancel()
	secure := tls.Client(conn, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = conn.Close() // it carried nothing
		return nil, fmt.Errorf("TLS handshake: %w", err)
	}
	return secure, nil
}

// reporter logs the failures that the library retries by itself.
type reporter struct {
	ctx    context.Context
	dialer *deliver.Dialer
}

func (r reporter) OnBrokerConnect(broker kgo.BrokerMetadata, _ time.Duration, _ net.Conn, err error) {
	if err == nil || r.ctx.Err() != nil {
		return
	}
	if errors.Is(err, io.EOF) {
		err = errors.New("it closed the new connection; check tls, sasl= and the credentials")
	}
	r.dialer.Report(fmt.Errorf("broker %s, port %d: %w", broker.Host, broker.Port, err))
}

// Send finds the messages at fault by halving, as a broker refuses a whole batch
// for one of its records, or for their sum.
func (s *session) Send(messages []*deliver.Message) error {
	s.produce(messages)
	var refused []*deliver.Message
	var failure error
	for i, m := range messages {
		err := s.records[i].err
		if err == nil {
			m.Confirm()
			continue
		}
		tooLarge := errors.Is(err, kerr.MessageTooLarge) || errors.Is(err, kerr.RecordListTooLarge)
		switch {
		case !tooLarge && !errors.Is(err, kerr.InvalidRecord):
			failure = cmp.Or(failure, err)
		case len(messages) > 1:
			refused = append(refused, m)
		case tooLarge:
			m.Drop(deliver.TooLarge, fmt.Errorf("a payload of %d bytes: %w; raise the topic's max.message.bytes", len(m.Payload), err))
		default:
			m.Drop(deliver.Rejected, err)
		}
	}
	if failure != nil || len(refused) == 0 {
		return failure
	}
	for half := range slices.Chunk(refused, (len(refused)+1)/2) {
		if err := s.Send(half); err != nil {
			return err
		}
	}
	return nil
}

// produce returns once each of s.records has its result.
func (s *session) produce(messages []*deliver.Message) {
	s.records = slices.Grow(s.records[:0], len(messages))[:len(messages)]
	s.text = s.text[:0]
	var results sync.WaitGroup
	results.Add(len(messages))
	for i, m := range messages {
		r := &s.records[i]
		r.headers = [...]kgo.RecordHeader{
			{Key: deliver.TimeHeader, Value: s.keep(m.AppendTime(s.text))},
			{Key: deliver.SrcHeader, Value: s.keep(m.AppendSrc(s.text))},
			{Key: deliver.DstHeader, Value: s.keep(m.AppendDst(s.text))},
		}
		r.Record = kgo.Record{Key: s.keep(m.AppendKey(s.text)), Value: m.Payload, Headers: r.headers[:]}
		s.client.Produce(s.ctx, &r.Record, func(_ *kgo.Record, err error) {
			r.err = err
			results.Done()
		})
	}
	if s.client.Flush(s.ctx) != nil {
		s.close()
	}
	results.Wait()
}

// keep takes s.text with a field appended, and returns the field.
func (s *session) keep(longer []byte) []byte {
	field := longer[len(s.text):]
	s.text = longer
	return field
}

func (s *session) Close() { s.close() }
