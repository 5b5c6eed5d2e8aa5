"""What a request is read against."""

from worker.requests.chat_template import ChatTemplate
from worker.requests.grammar import Grammars
from worker.requests.infill import Infill
from worker.requests.vocabulary import Vocabulary


class ServedModel:
    def __init__(self, vocabulary: Vocabulary, fingerprint: str) -> None:
        self.vocabulary = vocabulary
        self.fingerprint = fingerprint
        self.chat = ChatTemplate(vocabulary)
        self.infill = Infill(vocabulary)
        self.grammars = Grammars(vocabulary)
