package interop

import (
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/millrace-io/millrace/internal/testutil"
)

const queries = 200

// serveDNS answers each name with a text record that repeats it.
func serveDNS(t *testing.T, c net.PacketConn) {
	started, ended := make(chan struct{}), make(chan error, 1)
	server := &dns.Server{PacketConn: c, NotifyStartedFunc: func() { close(started) }}
	server.Handler = dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		answer, name := new(dns.Msg).SetReply(query), query.Question[0].Name
		answer.Answer = []dns.RR{&dns.TXT{Hdr: dns.RR_Header{Name: name, Rrtype: dns.TypeTXT, Class: dns.ClassINET}, Txt: []string{name}}}
		if err := w.WriteMsg(answer); err != nil {
			t.Error(err)
		}
	})
	go func() { ended <- server.ActivateAndServe() }()
	select {
	case <-started:
	case err := <-ended:
		t.Fatal(err)
	}
	t.Cleanup(func() {
		testutil.Check(t, server.Shutdown())
		testutil.Check(t, <-ended)
	})
}

// dig asks its questions, each from a new port, by a command such as exec.Command.
func dig(t *testing.T, command func(string, ...string) *exec.Cmd, host string, port int) {
	t.Helper()
	args := []string{"-r", "+short", "+tries=1", "+timeout=30", "-p", fmt.Sprint(port), "@" + host}
	var want strings.Builder
	for i := range queries {
		args = append(args, fmt.Sprintf("q%d.test.", i), "TXT")
		fmt.Fprintf(&want, "\"q%d.test.\"\n", i)
	}
	if out, err := command("dig", args...).CombinedOutput(); err != nil || string(out) != want.String() {
		t.Fatalf("dig: %v\n%s", err, out)
	}
}
