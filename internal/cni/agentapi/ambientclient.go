package agentapi

import (
	"errors"
	"time"
)

// ambientStatusTimeout is long because no pod's start waits for the answer.
const ambientStatusTimeout = 15 * time.Second

// Refusal is the error of an enrolment that the agent tried. Enrol's other errors mean that no agent in
// ambient mode has answered, so one that is starting may yet do it.
type Refusal struct{ error }

// Judge asks whether a pod on the agent's node is an ambient one.
func (c *Client) Judge(ref PodRef) (Verdict, error) {
	resp, err := c.call(request{Judge: &ref}, podTimeout)
	switch {
	case err != nil:
		return Verdict{}, err
	case resp.Verdict == nil:
		return Verdict{}, errors.New("the node agent's answer has no verdict")
	}
	return *resp.Verdict, nil
}

// Enrol waits up to EnrolTimeout for the agent to enrol a sandbox, and returns the netfilter.Backend that
// holds its rules. The caller keeps e.Netns. An agent that left an earlier request unanswered gets another
// chance, since nothing else can let the pod start.
func (c *Client) Enrol(e Enrolment) (backend string, err error) {
	if c.broken != nil {
		c.Close()
		*c = Client{path: c.path}
	}
	resp, err := c.call(request{Enrol: &e}, EnrolTimeout)
	switch {
	case err != nil && resp.Refused:
		return "", Refusal{err}
	case err != nil:
		return "", err
	case resp.Enrolled == nil:
		return "", errors.New("the node agent's answer does not say that the pod is enrolled")
	}
	return resp.Enrolled.Backend, nil
}

// Del tells the agent that a sandbox is being taken down, and must be the Client's last request. It waits
// for no answer and reports no failure: deleting a pod needs nothing, and the agent finds out for itself later.
func (c *Client) Del(s Sandbox) {
	_ = c.send(request{Del: &s}, time.Now().Add(reportTimeout))
}

// AmbientStatus asks for ambient mode's state on the agent's node.
func (c *Client) AmbientStatus() (AmbientStatus, error) {
	var resp response
	err := c.callFor(&resp, request{AmbientStatus: &struct{}{}}, ambientStatusTimeout)
	switch {
	case err != nil:
		return AmbientStatus{}, err
	case resp.AmbientStatus == nil:
		return AmbientStatus{}, errors.New("the node agent's answer has no status")
	}
	return *resp.AmbientStatus, nil
}
