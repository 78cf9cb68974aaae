// Package probe checks in the background whether collectors are alive.
package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const timeout = time.Second

// A Method is a way to check: tcp:PORT or http:PORT/PATH. The zero value is none.
type Method struct {
	port uint16
	path string // empty for TCP
}

var errForm = errors.New("want tcp:PORT or http:PORT/PATH, such as tcp:9100 or http:8080/health")

// Parse reads a method.
func Parse(text string) (Method, error) {
	protocol, rest, _ := strings.Cut(text, ":")
	portText, path, hasPath := strings.Cut(rest, "/")
	port, err := strconv.ParseUint(portText, 10, 16)
	switch {
	case err != nil || port == 0:
		return Method{}, errForm
	case protocol == "tcp" && !hasPath:
		return Method{port: uint16(port)}, nil
	case protocol != "http":
		return Method{}, errForm
	}
	if _, err := url.ParseRequestURI("/" + path); err != nil || strings.ContainsAny(path, " #") {
		return Method{}, fmt.Errorf("%q is not a URL's path; write special characters as %%XX", "/"+path)
	}
	return Method{port: uint16(port), path: "/" + path}, nil
}

func (m Method) String() string {
	if m.path == "" {
		return fmt.Sprint("tcp:", m.port)
	}
	return fmt.Sprint("http:", m.port, m.path)
}

// A Target is one collector, and the way to check it.
type Target struct {
	Method Method
	Addr   netip.Addr
	Host   string // as the user wrote it, for HTTP's Host header
	Link   string // the interface to leave by, if any
}

// check returns why the target is not alive.
func (t Target) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := t.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if t.Method.path == "" {
		return nil
	}
	return t.get(ctx, conn)
}

func (t Target) dial(ctx context.Context) (net.Conn, error) {
	var dialer net.Dialer
	if t.Link != "" {
		dialer.Control = func(_, _ string, raw syscall.RawConn) (bindErr error) {
			err := raw.Control(func(fd uintptr) { bindErr = unix.BindToDevice(int(fd), t.Link) })
			return cmp.Or(err, bindErr)
		}
	}
	return dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(t.Addr, t.Method.port).String())
}

// get asks over one connection, so it uses no proxy and follows no redirect.
func (t Target) get(ctx context.Context, conn net.Conn) error {
	address := net.JoinHostPort(t.Host, strconv.Itoa(int(t.Method.port)))
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+t.Method.path, nil)
	if err != nil {
		return err
	}
	request.Header.Set("User-Agent", "millrace")
	transport := http.Transport{
		DialContext:            func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		DisableKeepAlives:      true,
		MaxResponseHeaderBytes: 64 << 10,
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("GET %v: %w", request.URL, err)
	}
	defer response.Body.Close()
	if response.StatusCode < 200 || response.StatusCode >= 400 {
		return fmt.Errorf("GET %v: status %d", request.URL, response.StatusCode)
	}
	return nil
}
