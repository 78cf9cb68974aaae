package probe

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestChecks(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.RequestURI() {
		case "/ready?full=1":
		case "/moved":
			http.Redirect(w, r, "/sick", http.StatusFound)
		default:
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	at := netip.MustParseAddrPort(server.Listener.Addr().String())
	check := func(form string) error {
		return Target{Method: testutil.Must(Parse(fmt.Sprintf(form, at.Port()))), Addr: at.Addr(), Host: "localhost"}.check(t.Context())
	}
	for form, alive := range map[string]bool{"tcp:%d": true, "http:%d/ready?full=1": true, "http:%d/moved": true, "http:%d/sick": false, "http:%d": false} {
		if err := check(form); (err == nil) != alive {
			t.Errorf("%s: %v", form, err)
		}
	}
	server.Close()
	if check("tcp:%d") == nil {
		t.Error("a closed port is alive")
	}
}

func TestOneOddCheckChangesNothing(t *testing.T) {
	const checks, verdicts = "-+-++-+--", "----++++-"
	var verdict error
	f := &follower{func(err error) { verdict = err }}
	w := watch{followers: map[*follower]bool{f: true}}
	results := map[byte]error{'-': errors.New("down")}
	for i := range len(checks) {
		w.record(results[checks[i]])
		if !errors.Is(verdict, results[verdicts[i]]) {
			t.Fatalf("after %s, the verdict is %v", checks[:i+1], verdict)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"tcp:1", "http:080", "http:80/a%20b?c=d", "http:80/%", "tcp:1/", "udp:1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		m, err := Parse(text)
		if err != nil {
			return
		}
		if again, err := Parse(m.String()); again != m || err != nil {
			t.Fatalf("%q is written %q, which reads as %v, %v", text, m, again, err)
		}
	})
}
