package daemon

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestClientsThatDoNotReadLoseTheirTurn(t *testing.T) {
	begun := make(chan bool, maxScrapes)
	server := httptest.NewServer(limitScrapes(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/endless" {
			return
		}
		begun <- true
		block := make([]byte, 64<<10)
		for {
			if _, err := w.Write(block); err != nil {
				return
			}
		}
	}), 100*time.Millisecond))
	defer server.Close()
	for range maxScrapes {
		c := testutil.Must(net.Dial("tcp", server.Listener.Addr().String()))
		defer c.Close()
		testutil.Must(io.WriteString(c, "GET /endless HTTP/1.1\r\nHost: a\r\n\r\n"))
		<-begun
	}
	client := server.Client()
	client.Timeout = 30 * time.Second
	response, err := client.Get(server.URL)
	testutil.Check(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		t.Error(response.Status)
	}
}
