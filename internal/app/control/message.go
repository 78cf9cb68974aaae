// Package control is the daemon's control socket: a Unix socket that only its
// owner and root may use.
//
// It is of type SOCK_SEQPACKET, so the kernel keeps the bounds of messages, and ties
// passed descriptors to theirs. A message is one JSON object:
//
//	{"version": 1, "type": "sources", "body": {...}}
//
// A client's first message names a command in its type. What follows, in either
// direction and for however long, is up to that command. The daemon's last message
// has the type "end", or the type "error" and a text as its body.
package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
)

const (
	// version changes only if an older peer would misread a message. A new
	// command, type or field needs none.
	version = 1

	// MaxMessage is the limit on a message's bytes.
	MaxMessage = 64 << 10
	// MaxFiles is the limit on a message's descriptors: the kernel's SCM_MAX_FD.
	MaxFiles = 253

	maxType   = 32
	typeEnd   = "end"
	typeError = "error"
)

// A Message is what a Conn received.
type Message struct {
	Type string
	// Files came with the message. The receiver must close them.
	Files []*os.File

	body json.RawMessage
}

// Decode reads the body into v, and ignores fields that v lacks.
func (m Message) Decode(v any) error {
	if len(m.body) == 0 {
		return nil
	}
	if err := json.Unmarshal(m.body, v); err != nil {
		return fmt.Errorf("the body of a %q message is wrong: %w", m.Type, err)
	}
	return nil
}

// CloseFiles closes the descriptors that came with the message.
func (m Message) CloseFiles() {
	for _, f := range m.Files {
		_ = f.Close() // nothing was written through it
	}
}

type envelope struct {
	Version int             `json:"version"`
	Type    string          `json:"type"`
	Body    json.RawMessage `json:"body,omitempty"`
}

func encode(messageType string, body any) (data []byte, err error) {
	e := envelope{Version: version, Type: messageType}
	if body != nil {
		if e.Body, err = json.Marshal(body); err != nil {
			return nil, err
		}
	}
	if data, err = json.Marshal(e); len(data) > MaxMessage {
		return nil, errTooLong
	}
	return data, err
}

var errTooLong = fmt.Errorf("a control message is over the limit of %d bytes", MaxMessage)

func decode(data []byte) (Message, error) {
	if len(data) > MaxMessage {
		return Message{}, errTooLong
	}
	var e envelope
	err := json.Unmarshal(data, &e)
	switch {
	case e.Version > version: // before err, as a later version's fields may have other types
		return Message{}, fmt.Errorf("a control message of version %d came to a millrace that speaks version %d; use the same release on both sides", e.Version, version)
	case err != nil || e.Version < 1 || e.Type == "" || len(e.Type) > maxType:
		return Message{}, errors.New("that is not a millrace control message")
	}
	return Message{Type: e.Type, body: e.Body}, nil
}
