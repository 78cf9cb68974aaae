package brokers

import (
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestBrokersThatAreDownOrSilentHoldUpNothing(t *testing.T) {
	t.Parallel()
	for _, state := range []string{"down", "silent"} {
		t.Run(state, func(t *testing.T) {
			r := newRig(t)
			if state == "silent" {
				l := testutil.Must(net.Listen("tcp", r.broker)) // which never accepts
				defer l.Close()
			}
			r.run("json", "kafka:"+r.broker+"/feed", "nats:"+r.broker+"/feed", "stream:"+r.broker+",tls")
			r.send(numbered(0, 100)...)
			r.awaitSent(100)
			r.configure("json", "kafka:"+r.broker+"/feed", "nats:"+r.broker+"/other", "stream:"+r.broker+",tls")
			testutil.Check(t, r.daemon.Process.Signal(syscall.SIGHUP))
			r.awaitLog("reloaded")
			r.send(numbered(100, 50)...)
			r.awaitSent(150)
			r.stop(counts{"sent": 150}, counts{"undelivered": 150}, counts{"undelivered": 100}, counts{"undelivered": 50}, counts{"undelivered": 150})
		})
	}
}

func TestReplayFailsWithoutItsBroker(t *testing.T) {
	r := newRig(t)
	r.run("pcap:feed.pcapng")
	r.send(numbered(0, 10)...)
	r.stop(counts{"sent": 10})
	replay := func() ([]byte, error) {
		return r.command(testutil.Millrace(t), "replay", "feed.pcapng", "--output", "stream:"+r.broker+",framing=newline").CombinedOutput()
	}
	if out, err := replay(); err == nil || !strings.Contains(string(out), "connection refused") {
		t.Errorf("replay: %v\n%s", err, out)
	}
	received := collect(t, testutil.Must(net.Listen("tcp", r.broker)))
	if out, err := replay(); err != nil {
		t.Fatalf("replay: %v\n%s", err, out)
	}
	r.awaitText(received, strings.Join(numbered(0, 10), "\n")+"\n")
}

func TestASecretInTheWrongPlaceIsNotShown(t *testing.T) {
	r := newRig(t)
	r.write("bare", secret+"\n")
	for text, want := range map[string]string{
		"nats://alice:SECRET@HOST/feed":               "credentials come from files",
		"nats:SECRET@HOST/feed":                       "credentials come from files",
		"stream:alice:SECRET@HOST":                    "credentials come from files",
		"kafka:alice:a,SECRET@HOST/feed":              "option 1 is unknown",
		"kafka:alice:SECRET/feed":                     "the port must be",
		"kafak:alice:SECRET@HOST/feed":                "want one of",
		"kafka:HOST/feed,password=SECRET":             "option 1 is unknown",
		"kafka:HOST/feed,sasl=SECRET":                 "want plain",
		"kafka:HOST/feed,tls=SECRET":                  "as tls",
		"kafka:HOST/feed,queue=SECRET":                "is not a size",
		"kafka:HOST/feed?password=SECRET":             "with a topic",
		"nats:HOST/feed?token=SECRET":                 "with a subject",
		"nats:HOST/feed,token-file=SECRET":            "never the secret itself",
		"nats:HOST/feed,credentials=/a:SECRET":        "never the secret itself",
		"stream:HOST,tls,cert=bare,key=SECRET":        "never the secret itself",
		"stream:HOST,tls,cert=bare,key=bare":          "PEM",
		"kafka:HOST/feed,sasl=plain,credentials=bare": "USER:PASSWORD",
	} {
		text = strings.NewReplacer("SECRET", secret, "HOST", r.broker).Replace(text)
		r.configure(text)
		for _, args := range [][]string{{"--flow", "udp:" + r.host + ":" + flowPort, "--output", text}, {"--config", "millrace.toml"}} {
			out, err := r.command(testutil.Millrace(t), append([]string{"run", "--duration", "1ms"}, args...)...).CombinedOutput()
			if err == nil || strings.Contains(string(out), secret) || !strings.Contains(string(out), want) {
				t.Errorf("%s by %s: %v; want %q and no secret in:\n%s", text, args[0], err, want, out)
			}
		}
	}
}

func TestEngineLinksNoBrokersClient(t *testing.T) {
	deps := testutil.Sh(t, "cd '"+testutil.Root()+"' && go list -deps ./engine")
	if !strings.Contains(deps, "millrace/tile") || strings.Contains(deps, "franz-go") || strings.Contains(deps, "nats-io") {
		t.Errorf("engine links:\n%s", deps)
	}
}
