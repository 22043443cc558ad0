import memspan


class LastSession(memspan.TextMemory):
    def start(self):
        self.text = ""

    def write(self, session):
        self.text = memspan.render(session)

    def recall(self, question):
        return [memspan.Excerpt(self.text)]

    def footprint(self):
        return memspan.Footprint(text=len(self.text))
