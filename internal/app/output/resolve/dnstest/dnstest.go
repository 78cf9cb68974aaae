// Package dnstest gives an isolated test a DNS server of its own.
package dnstest

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

// A Server answers for the names that it has been given.
type Server struct {
	// Silent makes it ignore queries.
	Silent atomic.Bool

	addresses sync.Map
}

// Start makes a server the only one of the test's namespaces. The test must be isolated.
func Start(t *testing.T) *Server {
	conn := testutil.Must(net.ListenPacket("udp", "127.0.0.1:53"))
	t.Cleanup(func() { conn.Close() })
	path := filepath.Join(t.TempDir(), "resolv.conf")
	testutil.Check(t, os.WriteFile(path, []byte("nameserver 127.0.0.1\nsearch .\noptions timeout:30\n"), 0o600))
	testutil.Check(t, unix.Mount(path, "/etc/resolv.conf", "", unix.MS_BIND, ""))
	s := new(Server)
	go s.serve(conn)
	return s
}

// Set gives a name its one address.
func (s *Server) Set(name, address string) { s.addresses.Store(name, netip.MustParseAddr(address)) }

func (s *Server) serve(conn net.PacketConn) {
	b := make([]byte, 1500)
	for {
		n, client, err := conn.ReadFrom(b)
		if err != nil {
			return
		}
		var query dnsmessage.Message
		if s.Silent.Load() || query.Unpack(b[:n]) != nil || len(query.Questions) != 1 {
			continue
		}
		_, _ = conn.WriteTo(testutil.Must(s.answer(query).Pack()), client) // the client may have given up
	}
}

func (s *Server) answer(query dnsmessage.Message) *dnsmessage.Message {
	q := query.Questions[0]
	m := &dnsmessage.Message{Header: dnsmessage.Header{ID: query.ID, Response: true, Authoritative: true}, Questions: query.Questions}
	value, found := s.addresses.Load(strings.TrimSuffix(q.Name.String(), "."))
	if !found {
		m.RCode = dnsmessage.RCodeNameError
		return m
	}
	header := dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}
	switch addr := value.(netip.Addr); {
	case q.Type == dnsmessage.TypeA && addr.Is4():
		m.Answers = []dnsmessage.Resource{{Header: header, Body: &dnsmessage.AResource{A: addr.As4()}}}
	case q.Type == dnsmessage.TypeAAAA && addr.Is6():
		m.Answers = []dnsmessage.Resource{{Header: header, Body: &dnsmessage.AAAAResource{AAAA: addr.As16()}}}
	}
	return m
}
