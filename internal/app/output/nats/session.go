package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/millrace-io/millrace/internal/app/output/deliver"
)

const (
	// keyHeader stands in for the key that NATS does not have.
	keyHeader = "key"
	// ackTimeout is well within the two minutes for which a stream remembers IDs by default.
	ackTimeout = 30 * time.Second

	// JetStream's codes for a message, or its headers, over a stream's limit.
	messageExceedsMaximum jetstream.ErrorCode = 10054
	headerExceedsMaximum  jetstream.ErrorCode = 10097
)

var (
	errClosed = errors.New("the server closed the connection")
	errNoAck  = fmt.Errorf("the server acknowledged nothing for %v", ackTimeout)
)

// A session is one connection. The library's own reconnection is off, as it does
// not say which messages were lost with the old one.
type session struct {
	*config
	ctx    context.Context // ends with the connection too
	socket net.Conn
	conn   *nats.Conn
	stream jetstream.JetStream // nil without jetstream
	text   []byte
}

// dialed hands the library a connection that is open already.
type dialed struct{ net.Conn }

func (d dialed) Dial(_, _ string) (net.Conn, error) { return d.Conn, nil }

func (c *config) connect(ctx context.Context, d *deliver.Dialer) (deliver.Session, error) {
	socket, err := d.Dial(ctx, c.endpoint.Address)
	if err != nil {
		return nil, err
	}
	ctx, end := context.WithCancelCause(ctx)
	context.AfterFunc(ctx, func() { _ = socket.Close() }) // nothing else interrupts the library's writes
	options := []nats.Option{
		nats.Name("millrace"),
		nats.SetCustomDialer(dialed{socket}),
		nats.SkipHostLookup(),
		nats.NoReconnect(),
		nats.Timeout(deliver.ConnectTimeout),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { end(err) }),
		nats.ClosedHandler(func(conn *nats.Conn) { end(errors.Join(errClosed, conn.LastError())) }),
	}
	if config := d.TLS(c.endpoint.Address); config != nil {
		options = append(options, nats.Secure(config))
	}
	s := &session{config: c, ctx: ctx, socket: socket}
	s.conn, err = nats.Connect((&url.URL{Scheme: "nats", Host: c.endpoint.Address}).String(), append(options, c.login(d.Credentials())...)...)
	if err == nil && c.jetStream {
		s.stream, err = jetstream.New(s.conn)
	}
	if err != nil {
		end(err)
		return nil, err
	}
	return s, nil
}

func (c *config) login(credentials deliver.Credentials) []nats.Option {
	switch {
	case c.tokenFile != "":
		return []nats.Option{nats.Token(credentials.Secret)}
	case credentials.User != "":
		return []nats.Option{nats.UserInfo(credentials.User, credentials.Secret)}
	case credentials.Secret != "":
		return []nats.Option{nats.UserCredentialBytes([]byte(credentials.Secret))}
	}
	return nil
}

func (s *session) Send(messages []*deliver.Message) error {
	ctx, cancel := context.WithTimeoutCause(s.ctx, ackTimeout, errNoAck)
	defer cancel()
	var err error
	if s.jetStream {
		err = s.store(ctx, messages)
	} else {
		err = s.publish(ctx, messages)
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

func (s *session) newMsg() *nats.Msg {
	values := make([]string, 4)
	header := nats.Header{keyHeader: values[0:1], deliver.TimeHeader: values[1:2], deliver.SrcHeader: values[2:3], deliver.DstHeader: values[3:4]}
	return &nats.Msg{Subject: s.subject, Header: header}
}

// fill makes one string for all the headers.
func (s *session) fill(msg *nats.Msg, m *deliver.Message) {
	key := m.AppendKey(s.text[:0])
	withTime := m.AppendTime(key)
	withSrc := m.AppendSrc(withTime)
	s.text = m.AppendDst(withSrc)
	text := string(s.text)
	msg.Header[keyHeader][0] = text[:len(key)]
	msg.Header[deliver.TimeHeader][0] = text[len(key):len(withTime)]
	msg.Header[deliver.SrcHeader][0] = text[len(withTime):len(withSrc)]
	msg.Header[deliver.DstHeader][0] = text[len(withSrc):]
	msg.Data = m.Payload
}

func (s *session) dropTooLarge(m *deliver.Message) {
	m.Drop(deliver.TooLarge, fmt.Errorf("a payload of %d bytes, with its headers, is over the server's max_payload of %d", len(m.Payload), s.conn.MaxPayload()))
}

// publish takes the answer to a PING as the acknowledgement of all before it.
func (s *session) publish(ctx context.Context, messages []*deliver.Message) error {
	msg := s.newMsg()
	published := make([]*deliver.Message, 0, len(messages))
	for _, m := range messages {
		s.fill(msg, m)
		switch err := s.conn.PublishMsg(msg); {
		case errors.Is(err, nats.ErrMaxPayload):
			s.dropTooLarge(m)
		case err != nil:
			return err
		default:
			published = append(published, m)
		}
	}
	// A server that denies the subject says so before its PONG, and stays connected.
	if err := cmp.Or(s.conn.FlushWithContext(ctx), s.conn.LastError()); err != nil {
		return err
	}
	for _, m := range published {
		m.Confirm()
	}
	return nil
}

// store gives each message an ID, by which the stream discards a repeat.
func (s *session) store(ctx context.Context, messages []*deliver.Message) (failure error) {
	futures := make([]jetstream.PubAckFuture, len(messages))
	for i, m := range messages {
		msg := s.newMsg()
		s.fill(msg, m)
		msg.Header.Set(jetstream.MsgIDHeader, s.idPrefix+strconv.FormatUint(m.Number(), 10))
		future, err := s.stream.PublishMsgAsync(msg, jetstream.WithRetryAttempts(0)) // its retries would reorder
		if errors.Is(err, nats.ErrMaxPayload) {
			s.dropTooLarge(m)
			continue
		}
		if err != nil {
			failure = err
			break
		}
		futures[i] = future
	}
	for i, future := range futures {
		if future != nil {
			failure = cmp.Or(failure, s.settle(messages[i], await(ctx, future)))
		}
	}
	return failure
}

// await prefers an acknowledgement that has come to the end of the context.
func await(ctx context.Context, future jetstream.PubAckFuture) error {
	select {
	case <-future.Ok():
		return nil
	case err := <-future.Err():
		return err
	case <-ctx.Done():
	}
	select {
	case <-future.Ok():
		return nil
	default:
		return context.Cause(ctx)
	}
}

// settle returns an error that may pass, such as a stream that is full or missing.
func (s *session) settle(m *deliver.Message, err error) error {
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	switch {
	case err == nil:
		m.Confirm()
	case errors.Is(err, jetstream.ErrNoStreamResponse):
		return fmt.Errorf("no stream takes the subject %s; create one, or leave out the option jetstream", s.subject)
	case !refused || refusal.Code >= 500:
		return err
	case refusal.ErrorCode == messageExceedsMaximum || refusal.ErrorCode == headerExceedsMaximum:
		m.Drop(deliver.TooLarge, fmt.Errorf("a payload of %d bytes: %w; raise the stream's max_msg_size", len(m.Payload), err))
	default:
		m.Drop(deliver.Rejected, err)
	}
	return nil
}

func (s *session) Close() {
	_ = s.socket.Close() // first, as the library would wait to write what it has buffered
	s.conn.Close()
}
