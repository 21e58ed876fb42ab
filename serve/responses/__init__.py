"""The Responses protocol of OpenAI."""
