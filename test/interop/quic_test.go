package interop

import (
	"bytes"
	"context"
	"crypto/ed25519"
	cryptorand "crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"golang.org/x/sync/errgroup"

	"github.com/millrace-io/millrace/internal/testutil"
)

// An emulated guest can pause for seconds.
var quicConfig = &quic.Config{HandshakeIdleTimeout: time.Minute, MaxIdleTimeout: time.Minute}

var protocols = []string{"millrace-interop"}

// content is the same for both ends, so each knows what it should get.
func content(seed byte, size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), size)
}

const uploadSeed, downloadSeed = 1, 2

func sendContent(s *quic.Stream, seed byte, size int64) error {
	_, err := io.Copy(s, content(seed, size))
	return errors.Join(err, s.Close())
}

func checkContent(s *quic.Stream, seed byte, size int64) error {
	got, want := sha256.New(), sha256.New()
	n, err := io.Copy(got, s)
	if err != nil {
		return fmt.Errorf("after %d of %d bytes: %w", n, size, err)
	}
	if _, err = io.Copy(want, content(seed, size)); !bytes.Equal(got.Sum(nil), want.Sum(nil)) {
		return fmt.Errorf("got %d bytes with hash %x, want %d with %x", n, got.Sum(nil), size, want.Sum(nil))
	}
	return err
}

func serverTLS() *tls.Config {
	public, private, _ := ed25519.GenerateKey(nil)
	template := new(x509.Certificate)
	der := testutil.Must(x509.CreateCertificate(cryptorand.Reader, template, template, public, private))
	certificate := tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}
	return &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: protocols}
}

// serveQUIC takes one upload, and answers with a download.
func serveQUIC(ctx context.Context, c net.PacketConn, size int64) error {
	transport := &quic.Transport{Conn: c}
	defer transport.Close()
	listener, err := transport.Listen(serverTLS(), quicConfig)
	if err != nil {
		return err
	}
	conn, err := listener.Accept(ctx)
	if err != nil {
		return err
	}
	s, err := conn.AcceptStream(ctx)
	if err != nil {
		return err
	}
	if err := checkContent(s, uploadSeed, size); err != nil {
		return fmt.Errorf("upload: %w", err)
	}
	err = sendContent(s, downloadSeed, size)
	<-conn.Context().Done()
	return err
}

func dialQUIC(ctx context.Context, c net.PacketConn, server net.Addr, size int64) error {
	transport := &quic.Transport{Conn: c}
	defer transport.Close()
	conn, err := transport.Dial(ctx, server, &tls.Config{InsecureSkipVerify: true, NextProtos: protocols}, quicConfig)
	if err != nil {
		return err
	}
	s, err := conn.OpenStreamSync(ctx)
	if err != nil {
		return err
	}
	if err := sendContent(s, uploadSeed, size); err != nil {
		return err
	}
	if err := checkContent(s, downloadSeed, size); err != nil {
		return fmt.Errorf("download: %w", err)
	}
	return conn.CloseWithError(0, "")
}

// exchange moves size bytes each way.
func exchange(t *testing.T, server, client net.PacketConn, size int64) {
	t.Helper()
	both, ctx := errgroup.WithContext(t.Context())
	both.Go(func() error { return serveQUIC(ctx, server, size) })
	both.Go(func() error { return dialQUIC(ctx, client, server.LocalAddr(), size) })
	testutil.Check(t, both.Wait())
}
