// Package kafka produces a Kafka record for each packet.
package kafka

import (
	"context"
	"errors"
	"regexp"

	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/millrace-io/millrace/internal/app/output/deliver"
	"github.com/millrace-io/millrace/internal/app/output/kind"
)

const (
	form           = "kafka:HOST:PORT/TOPIC"
	maxTopicLength = 249
)

// Kind is the output kafka.
var Kind = kind.Kind{
	Name: "kafka", Form: form, Queued: true, Credentials: true, Events: deliver.Events,
	New: func() kind.Config {
		return &config{endpoint: deliver.Endpoint{ParseCredentials: deliver.ParsePassword}}
	},
}

var topicName = regexp.MustCompile(`^[\w.-]+$`)

type config struct {
	endpoint  deliver.Endpoint
	topic     string
	mechanism string
}

func (c *config) Options() []kind.Option {
	parse := func(name string) (string, error) {
		if mechanism(name, nil) == nil {
			return "", errors.New("want plain, scram-sha-256 or scram-sha-512")
		}
		return name, nil
	}
	return append(c.endpoint.TLSOptions(),
		kind.NewOption("sasl", "MECHANISM", &c.mechanism, parse, func(name string) string { return name }),
		deliver.FileOption("credentials", &c.endpoint.CredentialsFile))
}

func (c *config) Parse(target string) (kind.Description, error) {
	address, topic, err := deliver.SplitTarget(target, form)
	if err != nil {
		return kind.Description{}, err
	}
	if err := c.endpoint.ParseAddress(address, form); err != nil {
		return kind.Description{}, err
	}
	if !topicName.MatchString(topic) || len(topic) > maxTopicLength || topic == "." || topic == ".." {
		return kind.Description{}, errors.New("want " + form + ", with a topic of 1 to 249 letters, digits, dots, hyphens and underscores")
	}
	if (c.mechanism == "") != (c.endpoint.CredentialsFile == "") {
		return kind.Description{}, errors.New("a login needs both credentials=FILE and sasl=, which is plain, scram-sha-256 or scram-sha-512")
	}
	c.topic = topic
	return kind.Description{Target: c.endpoint.Address + "/" + topic}, nil
}

func (c *config) Prepare(_ context.Context, env kind.Env) (kind.Output, error) {
	return deliver.New(&c.endpoint, env, c.connect, deliver.TooLarge, deliver.Rejected)
}

// mechanism returns nil for a name that it does not know. Each login asks the
// dialer, so that a new password takes effect.
func mechanism(name string, d *deliver.Dialer) sasl.Mechanism {
	scramAuth := func(context.Context) (scram.Auth, error) {
		c := d.Credentials()
		return scram.Auth{User: c.User, Pass: c.Secret}, nil
	}
	switch name {
	case "plain":
		return plain.Plain(func(context.Context) (plain.Auth, error) {
			c := d.Credentials()
			return plain.Auth{User: c.User, Pass: c.Secret}, nil
		})
	case "scram-sha-256":
		return scram.Sha256(scramAuth)
	case "scram-sha-512":
		return scram.Sha512(scramAuth)
	}
	return nil
}
